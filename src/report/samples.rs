//! Statuses with every field filled, for the unit tests of what presents them.

use crate::model::{
    AgentId, AgentStatus, LastBackup, Leader, Memory, NodeId, NodeStatus, Progress, Reason, ShardId, ShardState,
    ShardStatus, SlotSet, Spec, Standing, Status, Timestamp,
};

pub fn id(number: u8) -> NodeId {
    NodeId([number; 20])
}

/// A node whose index, ID and port all come from `number`.
pub fn node(number: u8, role: Standing, primary: Option<u8>, slots: &str) -> NodeStatus {
    NodeStatus {
        id: Some(id(number)),
        address: format!("10.0.0.1:{}", 7000 + u16::from(number)).parse().ok(),
        index: Some(number.into()),
        allocation: None,
        host: Some("host".into()),
        zone: None,
        role,
        shard: None,
        primary: primary.map(id),
        in_sync: role == Standing::Replica,
        lag_bytes: primary.map(|_| 0),
        slots: slots.parse().unwrap(),
        keys: 10,
        memory: Memory { used: 50, data: 10, max: Some(100), evicts: false },
        version: None,
        agent: true,
        leaving: false,
        certificate_expiry: None,
        troubles: Vec::new(),
        behind: Vec::new(),
        load: Some(Default::default()),
        page: None,
    }
}

pub fn status() -> Status {
    let AgentStatus { cluster, agent, address, spec, conditions, .. } = agent();
    Status {
        cluster,
        identity: Some(id(0)),
        generation: Some(1),
        leader: Leader { agent, address, host: "host".into(), index: Some(0), page: None },
        updated_at: Timestamp(1_000),
        spec,
        spec_index: 7,
        settings_index: Some(0),
        primaries: 1,
        replicas: 1,
        converged: false,
        converged_since: None,
        drained: true,
        summary: "moving slots".into(),
        conditions,
        risks: Vec::new(),
        missing_rights: Vec::new(),
        open_nodes: 0,
        lost_slots: SlotSet::default(),
        fatal_hosts: vec!["host".into()],
        job: None,
        last_backup: Some(LastBackup {
            id: "first".into(),
            location: "/b".into(),
            taken_at: Timestamp(0),
            one_instant: true,
            keys: Default::default(),
            fuller: None,
        }),
        paused: None,
        progress: Some(Progress { seconds_left: Some(1), ..Progress::default() }),
        halted: None,
        sizes: Default::default(),
        shards: vec![ShardStatus {
            successor: None,
            name: ShardId(0),
            state: ShardState::Serving,
            slots: SlotSet::all(),
            primary: id(0),
            epoch: 1,
        }],
        nodes: vec![node(0, Standing::Primary, None, "0-16383"), node(1, Standing::Replica, Some(0), "")],
        nodes_omitted: 0,
    }
}

pub fn agent() -> AgentStatus {
    AgentStatus {
        cluster: "cache".parse().unwrap(),
        agent: AgentId("first".into()),
        address: "10.0.0.1:7000".parse().unwrap(),
        node: Some(id(0)),
        role: Standing::Primary,
        slots: 16_384,
        state_ok: true,
        ready: true,
        not_ready_because: None,
        leader: true,
        leaving: false,
        consul_reachable: true,
        spec: Spec::new(1, 1).ok(),
        certificate_expiry: Some(Timestamp(2_000)),
        conditions: vec![Reason::SharedLocation.warns("copies share a host", "Add one")],
        node_sees: Vec::new(),
    }
}
