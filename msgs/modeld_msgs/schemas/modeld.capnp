@0xd1c5a7e3904b6f28;
# modeld's own messages. They use slots of Event that openpilot reserves for forks, so other readers skip them.

struct ModeldTiming {
  # Where one frame's time went. Sent after the frame's other messages.

  frameId @0 :UInt32;
  droppedFrames @1 :UInt32;     # frame ids skipped since the previous step
  timestampEof @2 :UInt64;      # the camera's end of frame, ns on the camera's clock
  receivedMonoTime @3 :UInt64;  # the frame's packet was received, monotonic ns
  sentMonoTime @4 :UInt64;      # modelV2 was sent, monotonic ns

  # Seconds. The stages follow one another, and add up to `latency`.
  latency @5 :Float32;    # receivedMonoTime to sentMonoTime
  pair @6 :Float32;       # waiting for the other camera's frame
  prepare @7 :Float32;    # warp matrices and the network's small inputs
  dispatch @8 :Float32;   # waking the worker
  inference @9 :Float32;  # warp, history and network
  collect @10 :Float32;   # waking the loop
  decode @11 :Float32;    # heads, action, warnings and lane change
  publish @12 :Float32;   # writing and sending modelV2
}

struct ModeldOptics {
  # The focal lengths of cameras that are not a comma device's. An entry applies only to frames of its size.

  cameras @0 :List(Camera);

  struct Camera {
    stream @0 :UInt8;    # the VisionIPC stream: 0 narrow, 2 wide
    width @1 :UInt32;
    height @2 :UInt32;
    focalX @3 :Float32;  # pixels; the principal point is the frame's centre
    focalY @4 :Float32;
  }
}
