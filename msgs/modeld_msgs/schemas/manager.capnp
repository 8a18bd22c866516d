@0xd59494d8b61ca7fa;
# sunnypilot's model manager. Other forks put other structs in its slot of Event.

struct ModelManagerSP {
  activeBundle @0 :ModelManagerSP.ModelBundle;
  selectedBundle @1 :ModelManagerSP.ModelBundle;
  availableBundles @2 :List(ModelManagerSP.ModelBundle);

  struct ModelBundle {
    index @0 :UInt32;
    internalName @1 :Text;
    displayName @2 :Text;
    models @3 :List(ModelManagerSP.Model);
    status @4 :ModelManagerSP.DownloadStatus;
    generation @5 :UInt32;
    environment @6 :Text;
    runner @7 :ModelManagerSP.Runner;
    is20hz @8 :Bool;
    ref @9 :Text;
    minimumSelectorVersion @10 :UInt32;
    overrides @11 :List(ModelManagerSP.Override);
  }

  struct Model {
    type @0 :ModelManagerSP.Model.Type;
    artifact @1 :ModelManagerSP.Artifact;
    metadata @2 :ModelManagerSP.Artifact;

    enum Type {
      supercombo @0;
      navigation @1;
      vision @2;
      policy @3;
      offPolicy @4;
      onPolicy @5;
      chunked @6;
    }
  }

  struct Override {
    key @0 :Text;
    value @1 :Text;
  }

  struct Artifact {
    fileName @0 :Text;
    downloadUri @1 :ModelManagerSP.DownloadUri;
    downloadProgress @2 :ModelManagerSP.DownloadProgress;
    chunks @3 :List(ModelManagerSP.Chunk);
  }

  struct DownloadUri {
    uri @0 :Text;
    sha256 @1 :Text;
  }

  struct DownloadProgress {
    status @0 :ModelManagerSP.DownloadStatus;
    progress @1 :Float32;
    eta @2 :UInt32;
  }

  struct Chunk {
    fileName @0 :Text;
    sha256 @1 :Text;
  }

  enum DownloadStatus {
    notDownloading @0;
    downloading @1;
    downloaded @2;
    cached @3;
    failed @4;
    verifying @5;
  }

  enum Runner {
    snpe @0;
    tinygrad @1;
    stock @2;
  }
}
