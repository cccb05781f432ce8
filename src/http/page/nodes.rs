//! The page's pictures of the nodes: the slot map, the tables of nodes and of load, and the placement on hosts and zones.
//! A shard is told by its letter; its colour only repeats that.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use maud::{Markup, html};

use crate::model::{AgentStatus, NodeStatus, SLOT_COUNT, SlotSet, Standing, Status, split_host};
use crate::report::{self, Layout, Shard};

/// How many shard colours the style sheet has.
const COLOURS: usize = 6;
/// A narrower range has no room for its label, which is then only a tooltip.
const LABELLED_FROM: usize = SLOT_COUNT / 64;

fn colour(position: usize) -> String {
    format!("c{}", position % COLOURS)
}

pub(super) fn slot_map(status: &Status, layout: &Layout, agent: &AgentStatus) -> Markup {
    let is_own = |shard: &&Shard| shard.nodes.iter().any(|node| node.id.is_some() && node.id == agent.node);
    let owned: SlotSet = layout.shards.iter().map(|shard| &shard.slots).collect();
    let unowned = SlotSet::all().minus(&owned).minus(&status.lost_slots);
    html! {
        section #slots {
            h2 { "Slots" }
            svg role="img" aria-label="The shard that owns each range of slots" {
                @for (position, shard) in layout.shards.iter().enumerate() {
                    @let down = shard.nodes.iter().all(|node| node.role != Standing::Primary);
                    @for range in shard.slots.minus(&status.lost_slots).ranges() {
                        @if down {
                            (band(range, "gone", &format!("{} down", shard.label)))
                        } @else {
                            (band(range, &colour(position), &shard.label))
                        }
                    }
                }
                @for range in status.lost_slots.ranges() { (band(range, "gone", "lost")) }
                @for range in unowned.ranges() { (band(range, "unowned", "none")) }
            }
            div .axis { span { "0" } span { (SLOT_COUNT - 1) } }
            @if let Some(own) = layout.shards.iter().find(is_own).filter(|own| !own.slots.is_empty()) {
                p #own-slots { "This agent's node is in shard " (own.label) ", which has the slots " code { (own.slots) } "." }
            }
        }
    }
}

fn band(range: RangeInclusive<u16>, class: &str, label: &str) -> Markup {
    let share = |slots: usize| format!("{:.3}%", slots as f64 * 100.0 / SLOT_COUNT as f64);
    let (first, width) = (usize::from(*range.start()), range.len());
    html! {
        g class=(class) {
            title { (label) ": " (range.start()) "-" (range.end()) }
            rect x=(share(first)) width=(share(width)) height="100%" {}
            @if width >= LABELLED_FROM * label.len() { text x=(share(first + width / 2)) y="50%" { (label) } }
        }
    }
}

/// A narrow screen leaves the domain out.
fn host_name(host: &str) -> Markup {
    let (own, domain) = split_host(host);
    html! { (own) span .domain { (domain) } }
}

/// By these the script knows a row again when the order has changed.
fn row_id(node: &NodeStatus) -> Option<String> {
    node.id.map(|id| format!("node-{id}"))
}

fn is_sick(node: &NodeStatus) -> bool {
    matches!(node.role, Standing::Missing | Standing::Refused)
        || (node.role == Standing::Replica && !node.in_sync)
        || !node.troubles.is_empty()
        || !node.behind.is_empty()
}

/// The shards that have a sick node come first, and so do the sick nodes that are in none.
pub(super) fn table(status: &Status, layout: &Layout) -> Markup {
    let mut shards: Vec<_> = layout.shards.iter().enumerate().collect();
    shards.sort_by_key(|(_, shard)| (shard.primary().is_some(), !shard.nodes.iter().any(|node| is_sick(node))));
    let (sick, well): (Vec<&NodeStatus>, Vec<_>) = layout.outside.iter().partition(|node| is_sick(node));
    let outside = |nodes: &[&NodeStatus]| {
        html! { tbody { @for node in nodes { tr id=[row_id(node)] { td { "none" } (cells(node, status)) } } } }
    };
    html! {
        section #shards {
            h2 { "Shards" }
            div .scroll { table {
                thead { tr {
                    @for heading in ["Shard", "Role", "Index", "Host", "Notes"] { th { (heading) } }
                    @for heading in ["Slots", "Keys", "Memory", "Lag"] { th .figure { (heading) } }
                    @for heading in ["Address", "Zone", "Server"] { th { (heading) } }
                } }
                (outside(&sick))
                @for (position, shard) in shards {
                    tbody .shard id={ "shard-" (position) } {
                        @for (row, node) in shard.nodes.iter().enumerate() {
                            tr id=[row_id(node)] {
                                td { @if row == 0 { (tag(position, shard)) } }
                                (cells(node, status))
                            }
                        }
                    }
                }
                (outside(&well))
            } }
            @if status.nodes_omitted > 0 { p { (status.nodes_omitted) " more nodes did not fit the status." } }
        }
    }
}

fn tag(position: usize, shard: &Shard) -> Markup {
    html! { span .tag .(colour(position)) title=(shard.slots.describe()) { (shard.label) } }
}

fn cells(node: &NodeStatus, status: &Status) -> Markup {
    let host = node.host.as_deref().unwrap_or_default();
    html! {
        td .(node.role) { (node.role) }
        td { @if let Some(index) = node.index { (index) } }
        td .name title=(host) {
            @if let Some(page) = &node.page { a href={ "http://" (page) "/" } { (host_name(host)) } } @else { (host_name(host)) }
        }
        td .sick[is_sick(node)] { (report::notes(node, status)) }
        td .figure { @if !node.slots.is_empty() { (report::count(node.slots.len() as u64)) } }
        td .figure { @if node.role != Standing::Missing { (report::count(node.keys)) } }
        td .figure {
            (report::memory(node))
            @if let Some(share) = report::fullness(node) { " " meter value=(share) high="0.85" optimum="0" {} }
        }
        td .figure { (report::lag(node)) }
        td title=[node.id] { @if let Some(address) = &node.address { (address) } }
        td { (node.zone.as_deref().unwrap_or_default()) }
        td { @if let Some(version) = node.version { (version) } }
    }
}

pub(super) fn load(layout: &Layout) -> Markup {
    let size = |shard: &Shard| shard.primary().map(|primary| primary.memory.data);
    let largest = layout.shards.iter().filter_map(size).max().unwrap_or(0).max(1);
    html! {
        section #load {
            h2 { "Size and load" }
            div .scroll { table {
                thead { tr {
                    th { "Shard" } th { "Size" }
                    @for heading in ["Ops/s", "CPU", "Clients", "Evicted/s", "In/s", "Out/s"] { th .figure { (heading) } }
                } }
                tbody {
                    @for (position, shard) in layout.shards.iter().enumerate() {
                        tr {
                            td { (tag(position, shard)) }
                            td .size {
                                @if let Some(size) = size(shard) { meter value=(size) max=(largest) {} " " (report::bytes(size)) }
                            }
                            @for figure in shard.load().as_ref().map(report::load).unwrap_or_default() {
                                td .figure { (figure) }
                            }
                        }
                    }
                }
            } }
        }
    }
}

pub(super) fn placement(layout: &Layout) -> Markup {
    let shards = layout.shards.iter().enumerate();
    let inside =
        shards.flat_map(|(position, shard)| shard.nodes.iter().map(move |node| (Some((position, shard)), node)));
    let mut zones = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for (shard, node) in inside.chain(layout.outside.iter().map(|node| (None, node))) {
        let hosts = zones.entry(node.zone.as_deref()).or_default();
        hosts.entry(node.host.as_deref().unwrap_or("unknown host")).or_default().push((shard, node.role));
    }
    html! {
        section #placement {
            h2 { "Placement" }
            div .zones {
                @for (zone, hosts) in &zones {
                    div .zone {
                        @if let Some(zone) = zone { h3 { (zone) } }
                        div .hosts {
                            @for (host, nodes) in hosts {
                                div .host {
                                    h4 title=(host) { (host_name(host)) }
                                    @for (shard, role) in nodes {
                                        div .(role) {
                                            @if let Some((position, shard)) = shard { (tag(*position, shard)) " " }
                                            (role)
                                        }
                                    }
                                }
                            }
                        }
                    }
                }
            }
        }
    }
}
