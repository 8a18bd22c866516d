@0xf61b1c53a1a63e3a;
# The device, and the markers at the ends of a log.

struct InitData {
  kernelArgs @0 :List(Text);
  gctxDEPRECATED @1 :Text;
  dongleId @2 :Text;
  deviceType @3 :InitData.DeviceType;
  version @4 :Text;
  androidBuildInfo @5 :AnyPointer;
  androidSensorsDEPRECATED @6 :AnyPointer;
  chffrAndroidExtraDEPRECATED @7 :AnyPointer;
  pandaInfo @8 :AnyPointer;
  dirty @9 :Bool;
  gitCommit @10 :Text;
  gitBranch @11 :Text;
  passive @12 :Bool;
  gitRemote @13 :Text;
  iosBuildInfoDEPRECATED @14 :AnyPointer;
  kernelVersion @15 :Text;
  androidProperties @16 :AnyPointer;
  params @17 :ParamMap;
  osVersion @18 :Text;
  commands @19 :AnyPointer;
  wallTimeNanos @20 :UInt64;
  gitCommitDate @21 :Text;
  bootlogId @22 :Text;
  gitSrcCommit @23 :Text;
  gitSrcCommitDate @24 :Text;

  enum DeviceType {
    unknown @0;
    neo @1;
    chffrAndroid @2;
    chffrIos @3;
    tici @4;
    pc @5;
    tizi @6;
    mici @7;
  }
}

struct ParamMap {
  entries @0 :List(ParamMap.Entry);

  struct Entry {
    key @0 :Text;
    value @1 :Data;
  }
}

struct DeviceState {
  cpu0DEPRECATED @0 :UInt16;
  cpu1DEPRECATED @1 :UInt16;
  cpu2DEPRECATED @2 :UInt16;
  cpu3DEPRECATED @3 :UInt16;
  memDEPRECATED @4 :UInt16;
  gpuDEPRECATED @5 :UInt16;
  batDEPRECATED @6 :UInt32;
  freeSpacePercent @7 :Float32;
  batteryPercentDEPRECATED @8 :Int16;
  batteryStatusDEPRECATED @9 :Text;
  fanSpeedPercentDesired @10 :UInt16;
  started @11 :Bool;
  usbOnlineDEPRECATED @12 :Bool;
  startedMonoTime @13 :UInt64;
  thermalStatus @14 :UInt16;
  batteryCurrentDEPRECATED @15 :Int32;
  batteryVoltageDEPRECATED @16 :Int32;
  chargingErrorDEPRECATED @17 :Bool;
  chargingDisabledDEPRECATED @18 :Bool;
  memoryUsagePercent @19 :Int8;
  cpuUsagePercentDEPRECATED @20 :Int8;
  pa0DEPRECATED @21 :UInt16;
  networkType @22 :UInt16;
  offroadPowerUsageUwh @23 :UInt32;
  networkStrength @24 :UInt16;
  carBatteryCapacityUwh @25 :UInt32;
  cpuTempC @26 :List(Float32);
  gpuTempC @27 :List(Float32);
  memoryTempC @28 :Float32;
  batteryTempCDEPRECATED @29 :Float32;
  ambientTempCDEPRECATED @30 :Float32;
  networkInfo @31 :AnyPointer;
  lastAthenaPingTime @32 :UInt64;
  gpuUsagePercent @33 :Int8;
  cpuUsagePercent @34 :List(Int8);
  nvmeTempCDEPRECATED @35 :List(Float32);
  modemTempC @36 :List(Float32);
  screenBrightnessPercent @37 :Int8;
  thermalZones @38 :AnyPointer;
  pmicTempC @39 :List(Float32);
  powerDrawW @40 :Float32;
  networkMetered @41 :Bool;
  somPowerDrawW @42 :Float32;
  networkStats @43 :AnyPointer;
  maxTempC @44 :Float32;
  deviceType @45 :InitData.DeviceType;
  intakeTempC @46 :Float32;
  exhaustTempC @47 :Float32;
  gnssTempC @48 :Float32;
  dspTempC @49 :Float32;
  bottomSocTempC @50 :Float32;
  chestnutPresent @51 :Bool;
  usbState @52 :AnyPointer;
}

struct Sentinel {
  type @0 :Sentinel.SentinelType;
  signal @1 :Int32;

  enum SentinelType {
    endOfSegment @0;
    endOfRoute @1;
    startOfSegment @2;
    startOfRoute @3;
  }
}
