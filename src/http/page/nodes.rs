//! The page's three pictures of the nodes: the slot map, the table by shard, and the placement on hosts and zones.
//! A shard is told by its letter; its colour only repeats that.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use maud::{Markup, html};

use crate::model::{NodeStatus, SLOT_COUNT, SlotSet, Standing, Status};
use crate::report::{self, Layout, Shard};

/// How many shard colours the style sheet has.
const COLOURS: usize = 6;
/// A narrower range has no room for its label, which is then only a tooltip.
const LABELLED_FROM: usize = SLOT_COUNT / 64;

fn colour(position: usize) -> String {
    format!("c{}", position % COLOURS)
}

pub(super) fn slot_map(status: &Status, layout: &Layout) -> Markup {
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

pub(super) fn table(status: &Status, layout: &Layout) -> Markup {
    html! {
        section #shards {
            h2 { "Shards" }
            div .scroll { table {
                thead { tr {
                    @for heading in ["Shard", "Role", "Index", "Address", "Host", "Zone"] { th { (heading) } }
                    @for heading in ["Slots", "Keys", "Memory", "Lag"] { th .figure { (heading) } }
                    th { "Server" } th { "Notes" }
                } }
                @for (position, shard) in layout.shards.iter().enumerate() {
                    tbody .shard {
                        @for (row, node) in shard.nodes.iter().enumerate() {
                            tr {
                                td { @if row == 0 { (tag(position, shard)) } }
                                (cells(node, status))
                            }
                        }
                    }
                }
                tbody { @for node in &layout.outside { tr { td { "none" } (cells(node, status)) } } }
            } }
            @if status.nodes_omitted > 0 { p { (status.nodes_omitted) " more nodes did not fit the status." } }
        }
    }
}

fn tag(position: usize, shard: &Shard) -> Markup {
    html! { span .tag .(colour(position)) title=(shard.slots.describe()) { (shard.label) } }
}

fn cells(node: &NodeStatus, status: &Status) -> Markup {
    html! {
        td .(node.role) { (node.role) }
        td { @if let Some(index) = node.index { (index) } }
        td title=[node.id] { @if let Some(address) = &node.address { (address) } }
        td .prose { (node.host.as_deref().unwrap_or_default()) }
        td .prose { (node.zone.as_deref().unwrap_or_default()) }
        td .figure { @if !node.slots.is_empty() { (report::count(node.slots.len() as u64)) } }
        td .figure { @if node.role != Standing::Missing { (report::count(node.keys)) } }
        td .figure {
            (report::memory(node))
            @if let Some(share) = report::fullness(node) { " " meter value=(share) high="0.85" optimum="0" {} }
        }
        td .figure { (report::lag(node)) }
        td { @if let Some(version) = node.version { (version) } }
        td { (report::notes(node, status)) }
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
                                    h4 { (host) }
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
