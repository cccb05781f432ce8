//! What can happen to a cluster.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Scale,
    Replace,
    Upgrade,
    TogglePause,
    AskForFailover,
    SpoilSpec,
    KillAgent,
    PauseAgent,
    EndSession,
    StopConsul,
    WipeConsul,
    RestoreConsul,
    Bar,
    Intrude,
    MoveByHand,
    KillRedis,
    PauseRedis,
    CutOff,
    LoseHost,
    Relocate,
    RelocateAll,
    StopUnready,
    FailOverByHand,
    BlackHole,
    Misname,
    ReuseAddress,
    CopyDisk,
    LockOut,
    ForbidFailover,
    Partition,
    LoseShard,
    KillBoth,
    FillUp,
    ResetStats,
    ForgetByHand,
    ReplicateByHand,
}

/// Which events a run has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventMix {
    /// Scaling, replacements, upgrades and the operator's commands. No write may be lost.
    Planned,
    /// Scaling, while agents and Consul fail and Redis does not. No write may be lost.
    Control,
    /// All of those, and Redis fails too.
    Crashes,
    /// Stops and crashes alone.
    Failovers,
}

impl EventMix {
    pub fn has_crashes(self) -> bool {
        matches!(self, Self::Crashes | Self::Failovers)
    }
}
