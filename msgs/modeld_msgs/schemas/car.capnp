@0xe3803fe3ac046682;
# The car, its controls and its driver.

struct CarState {
  errorsDEPRECATED @0 :List(UInt16);
  vEgo @1 :Float32;
  wheelSpeeds @2 :AnyPointer;
  gasDEPRECATED @3 :Float32;
  gasPressed @4 :Bool;
  brakeDEPRECATED @5 :Float32;
  brakePressed @6 :Bool;
  steeringAngleDeg @7 :Float32;
  steeringTorque @8 :Float32;
  steeringPressed @9 :Bool;
  cruiseState @10 :AnyPointer;
  buttonEvents @11 :AnyPointer;
  canMonoTimesDEPRECATED @12 :List(UInt64);
  eventsDEPRECATED @13 :AnyPointer;
  gearShifter @14 :CarState.GearShifter;
  steeringRateDeg @15 :Float32;
  aEgo @16 :Float32;
  vEgoRaw @17 :Float32;
  standstill @18 :Bool;
  brakeLightsDEPRECATED @19 :Bool;
  leftBlinker @20 :Bool;
  rightBlinker @21 :Bool;
  yawRate @22 :Float32;
  genericToggle @23 :Bool;
  doorOpen @24 :Bool;
  seatbeltUnlatched @25 :Bool;
  canValid @26 :Bool;
  steeringTorqueEps @27 :Float32;
  clutchPressedDEPRECATED @28 :Bool;
  steeringRateLimitedDEPRECATED @29 :Bool;
  stockAeb @30 :Bool;
  stockFcw @31 :Bool;
  espDisabled @32 :Bool;
  leftBlindspot @33 :Bool;
  rightBlindspot @34 :Bool;
  steerFaultTemporary @35 :Bool;
  steerFaultPermanent @36 :Bool;
  steeringAngleOffsetDeg @37 :Float32;
  brakeHoldActive @38 :Bool;
  parkingBrake @39 :Bool;
  canTimeout @40 :Bool;
  fuelGauge @41 :Float32;
  accFaulted @42 :Bool;
  charging @43 :Bool;
  vEgoCluster @44 :Float32;
  regenBraking @45 :Bool;
  engineRpmDEPRECATED @46 :Float32;
  carFaultedNonCritical @47 :Bool;
  canErrorCounter @48 :UInt32;
  canRcvTimeoutDEPRECATED @49 :Bool;
  cumLagMs @50 :Float32;
  espActive @51 :Bool;
  vehicleSensorsInvalid @52 :Bool;
  vCruise @53 :Float32;
  vCruiseCluster @54 :Float32;
  invalidLkasSetting @55 :Bool;
  lowSpeedAlert @56 :Bool;
  buttonEnable @57 :Bool;
  steeringDisengage @58 :Bool;
  stockLkas @59 :Bool;
  blockPcmEnable @60 :Bool;
  carNotReady @61 :Bool;

  enum GearShifter {
    unknown @0;
    park @1;
    drive @2;
    neutral @3;
    reverse @4;
    sport @5;
    low @6;
    brake @7;
    eco @8;
    manumatic @9;
  }
}

struct CarControl {
  enabled @0 :Bool;
  gasDEPRECATED @1 :Float32;
  brakeDEPRECATED @2 :Float32;
  steeringTorqueDEPRECATED @3 :Float32;
  cruiseControl @4 :AnyPointer;
  hudControl @5 :AnyPointer;
  actuators @6 :AnyPointer;
  activeDEPRECATED @7 :Bool;
  rollDEPRECATED @8 :Float32;
  pitchDEPRECATED @9 :Float32;
  actuatorsOutputDEPRECATED @10 :AnyPointer;
  latActive @11 :Bool;
  longActive @12 :Bool;
  orientationNED @13 :List(Float32);
  angularVelocity @14 :List(Float32);
  leftBlinker @15 :Bool;
  rightBlinker @16 :Bool;
  currentCurvature @17 :Float32;
  driverMonitoringEscalation @18 :Bool;
}

struct CarParams {
  brand @0 :Text;
  carFingerprint @1 :Text;
  enableGasInterceptorDEPRECATED @2 :Bool;
  pcmCruise @3 :Bool;
  enableCameraDEPRECATED @4 :Bool;
  enableDsuDEPRECATED @5 :Bool;
  enableApgsDEPRECATED @6 :Bool;
  minEnableSpeed @7 :Float32;
  minSteerSpeed @8 :Float32;
  safetyModelDEPRECATED @9 :UInt16;
  safetyParamDEPRECATED @10 :Int16;
  steerMaxBPDEPRECATED @11 :List(Float32);
  steerMaxVDEPRECATED @12 :List(Float32);
  gasMaxBPDEPRECATED @13 :List(Float32);
  gasMaxVDEPRECATED @14 :List(Float32);
  brakeMaxBPDEPRECATED @15 :List(Float32);
  brakeMaxVDEPRECATED @16 :List(Float32);
  mass @17 :Float32;
  wheelbase @18 :Float32;
  centerToFront @19 :Float32;
  steerRatio @20 :Float32;
  steerRatioRear @21 :Float32;
  rotationalInertia @22 :Float32;
  tireStiffnessFront @23 :Float32;
  tireStiffnessRear @24 :Float32;
  longitudinalTuning @25 :AnyPointer;
  steerLimitAlertDEPRECATED @28 :Bool;
  vEgoStoppingDEPRECATED @29 :Float32;
  directAccelControlDEPRECATED @30 :Bool;
  stoppingControlDEPRECATED @31 :Bool;
  startAccelDEPRECATED @32 :Float32;
  steerRateCostDEPRECATED @33 :Float32;
  steerControlType @34 :UInt16;
  radarUnavailable @35 :Bool;
  steerActuatorDelay @36 :Float32;
  openpilotLongitudinalControl @37 :Bool;
  carVin @38 :Text;
  isPandaBlackDEPRECATED @39 :Bool;
  dashcamOnly @41 :Bool;
  safetyModelPassiveDEPRECATED @42 :UInt16;
  transmissionType @43 :UInt16;
  carFw @44 :AnyPointer;
  radarTimeStepDEPRECATED @45 :Float32 = 0.05;
  communityFeatureDEPRECATED @46 :Bool;
  steerLimitTimer @47 :Float32;
  lateralParams @48 :AnyPointer;
  fingerprintSource @49 :UInt16;
  networkLocation @50 :UInt16;
  minSpeedCanDEPRECATED @51 :Float32;
  stoppingDecelRateDEPRECATED @52 :Float32;
  startingAccelRateDEPRECATED @53 :Float32;
  maxSteeringAngleDegDEPRECATED @54 :Float32;
  fuzzyFingerprint @55 :Bool;
  enableBsm @56 :Bool;
  hasStockCameraDEPRECATED @57 :Bool;
  longitudinalActuatorDelay @58 :Float32;
  vEgoStartingDEPRECATED @59 :Float32;
  stopAccel @60 :Float32;
  longitudinalActuatorDelayLowerBoundDEPRECATED @61 :Float32;
  safetyConfigs @62 :AnyPointer;
  wheelSpeedFactor @63 :Float32;
  flags @64 :UInt32;
  alternativeExperience @65 :Int16;
  notCar @66 :Bool;
  maxLateralAccel @68 :Float32;
  autoResumeSng @69 :Bool;
  startingStateDEPRECATED @70 :Bool;
  alphaLongitudinalAvailable @71 :Bool;
  tireStiffnessFactor @72 :Float32;
  passive @73 :Bool;
  radarDelay @74 :Float32;
  secOcRequired @75 :Bool;
  secOcKeyAvailable @76 :Bool;
  steerAtStandstill @77 :Bool;

  lateralTuning :union {
    pid @26 :AnyPointer;
    indiDEPRECATED @27 :AnyPointer;
    lqrDEPRECATED @40 :AnyPointer;
    torque @67 :AnyPointer;
  }
}

struct LiveDelayData {
  lateralDelay @0 :Float32;
  validBlocks @1 :Int32;
  status @2 :LiveDelayData.Status;
  lateralDelayEstimate @3 :Float32;
  points @4 :List(Float32);
  lateralDelayEstimateStd @5 :Float32;
  calPerc @6 :Int8;
  version @7 :Int32;

  enum Status {
    unestimated @0;
    estimated @1;
    invalid @2;
  }
}

struct DriverMonitoringState {
  lockout @0 :Bool;
  alertCountLockoutPercentDEPRECATED @1 :Int8;
  alertTimeLockoutPercentDEPRECATED @2 :Int8;
  alwaysOn @3 :Bool;
  alwaysOnLockout @4 :Bool;
  alertLevel @5 :UInt16;
  activePolicy @6 :UInt16;
  isRHD @7 :Bool;
  rhdCalibration @8 :AnyPointer;
  visionPolicyState @9 :AnyPointer;
  wheeltouchPolicyState @10 :AnyPointer;
  lockoutMinutesRemaining @11 :Int8;
  alert3Count @12 :Int8;
  noResponseCount @13 :Int8;
  noResponseForceDecel @14 :Bool;
  lockoutCount @15 :Int8;
}

struct DriverMonitoringStateDEPRECATED {
  eventsDEPRECATED @0 :AnyPointer;
  faceDetected @1 :Bool;
  isDistracted @2 :Bool;
  awarenessStatus @3 :Float32;
  isRHD @4 :Bool;
  rhdCheckedDEPRECATED @5 :Bool;
  posePitchOffset @6 :Float32;
  posePitchValidCount @7 :UInt32;
  poseYawOffset @8 :Float32;
  poseYawValidCount @9 :UInt32;
  stepChange @10 :Float32;
  awarenessActive @11 :Float32;
  awarenessPassive @12 :Float32;
  isLowStd @13 :Bool;
  hiStdCount @14 :UInt32;
  isPreviewDEPRECATED @15 :Bool;
  isActiveMode @16 :Bool;
  distractedType @17 :UInt32;
  events @18 :AnyPointer;
  uncertainCount @19 :UInt32;
  phoneProbOffsetDEPRECATED @20 :Float32;
  phoneProbValidCountDEPRECATED @21 :UInt32;
}
