use proptest::collection::{btree_set, vec};
use proptest::prelude::*;

use super::*;

fn id(byte: u8) -> NodeId {
    NodeId([byte; 20])
}

#[test]
fn dead_nameless_and_half_met_nodes_are_told_apart() {
    let [a, b, c, d] = [1, 2, 3, 4].map(id);
    let nodes: Nodes = format!(
        "{a} :7000@17000 myself,master - 0 0 3 connected 0-9 20 [5->-{b}] [6->-{b}] [30-<-{c}]\n\
         {b} :0@0 master,fail,noaddr - 1 1 2 disconnected 30\n\
         {c} 10.0.0.3:7000@17000 slave,fail?,nofailover {a} 1 1 3 connected\n\
         {d} 10.0.0.4:7000@17000 handshake - 0 0 0 disconnected\n"
    )
    .parse()
    .unwrap();
    assert_eq!((nodes.id, nodes.bus_port, nodes.own.epoch), (a, 17000, 3));
    assert_eq!(nodes.own.slots.to_string(), "0-9,20");
    assert_eq!((nodes.migrating[&b].to_string(), nodes.importing[&c].to_string()), ("5-6".into(), "30".into()));
    assert_eq!(nodes.view.peers.keys().copied().collect::<Vec<_>>(), [a, b, c]);
    let (dead, replica) = (&nodes.view.peers[&b], &nodes.view.peers[&c]);
    assert_eq!((&dead.address, dead.failed, dead.connected), (&None, true, false));
    assert_eq!((replica.follows, replica.failed, replica.suspected), (Some(a), false, true));
}

const INFO: &str = "cluster_state:ok\r\ncluster_current_epoch:7\r\n# Server\r\nredis_version:7.2.4\r\n\
    used_memory:5000\r\nused_memory_startup:1000\r\nmaxmemory:0\r\nrole:slave\r\nmaster_link_status:down\r\n\
    master_sync_in_progress:0\r\nslave_repl_offset:42\r\nmaster_repl_offset:0\r\n\
    db0:keys=5,expires=0\r\ndb3:keys=7,expires=0\r\n";

#[test]
fn a_link_that_was_never_up_is_not_a_lost_one() {
    let vitals = |extra: &str| format!("{INFO}{extra}").parse::<Vitals>().unwrap();
    assert!(!vitals("master_link_down_since_seconds:-1").replication.link_lost);
    let lost = vitals("master_link_down_since_seconds:0\r\nvalkey_version:9.1.0-rc1");
    assert!(lost.replication.link_lost);
    assert_eq!((lost.keys, lost.replication.offset, lost.version.to_string()), (12, 42, "Valkey 9.1.0".into()));
    assert_eq!(lost.memory, Memory { used: 5000, data: 4000, max: None, evicts: false });
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn rows_of_every_version_are_read_back(
        host in prop::sample::select(vec!["10.0.0.1", "::1", "fd00::1:2", "redis-0.internal"]),
        ports in (1..=u16::MAX, 1..=u16::MAX),
        extra in prop::sample::select(vec!["", ",", ",redis-0.internal", ",,tls-port=0,shard-id=ab", ",h,a=b@c:1"]),
        slots in btree_set(0..16_384u16, 0..20),
        open in btree_set(0..16_384u16, 0..5),
        epoch: u64,
        end in prop::sample::select(vec!["", "\n", "\r\n"]),
    ) {
        let (slots, open): (SlotSet, SlotSet) = (slots.into_iter().collect(), open.into_iter().collect());
        let marks: String = open.iter().map(|slot| format!(" [{slot}-<-{}]", id(2))).collect();
        let (owned, (port, bus)) = (slots.to_string().replace(',', " "), ports);
        let text = format!("{} {host}:{port}@{bus}{extra} myself,master - 0 0 {epoch} connected {owned}{marks}{end}", id(1));
        let nodes: Nodes = text.parse().unwrap();
        prop_assert_eq!(nodes.own.address.map(|address| (address.host, address.port)), Some((host.into(), port)));
        prop_assert_eq!((nodes.bus_port, nodes.own.epoch, nodes.own.slots), (bus, epoch, slots));
        prop_assert_eq!(nodes.importing.values().collect::<SlotSet>(), open);
    }

    #[test]
    fn a_damaged_reply_is_an_error_or_names_its_own_node(edits in vec((0..200usize, any::<char>()), 1..6)) {
        let damage = |text: &str| {
            let mut letters: Vec<char> = text.chars().collect();
            edits.iter().for_each(|&(at, letter)| letters[at % text.len()] = letter);
            letters.into_iter().collect::<String>()
        };
        let row = format!("{} ::1:7000@17000,h myself,master - 0 0 3 connected 0-9 [5->-{}]", id(1), id(2));
        if let Ok(nodes) = damage(&row).parse::<Nodes>() {
            prop_assert_eq!(&nodes.view.peers[&nodes.id], &nodes.own);
        }
        if let Ok(vitals) = damage(INFO).parse::<Vitals>() {
            prop_assert!(vitals.memory.data <= vitals.memory.used);
        }
    }
}
