//! The page at `/`. It is drawn here, and its script only fetches it again. maud escapes all text.

mod nodes;

use std::time::Duration;

use maud::{DOCTYPE, Markup, html};

use crate::model::{AgentStatus, Condition, EventOutcome, History, Reason, Standing, Status};
use crate::report::findings::{self, Finding};
use crate::report::{self, Cause, Layout, Report, Verdict};

const EVENTS_SHOWN: usize = 8;

pub(super) fn render(agent: &AgentStatus, report: &Result<Report, String>, history: &History) -> Markup {
    // What this agent's own node sees is newer than the leader's word.
    let verdict = match report.as_ref().map_or(Verdict::Stale, Report::verdict) {
        Verdict::Converged | Verdict::Stale if sees(agent, Reason::ClusterDown) || sees(agent, Reason::PrimaryDown) => {
            Verdict::Outage
        }
        Verdict::Converged if !agent.node_sees.is_empty() || agent.role == Standing::Missing => Verdict::NotConverged,
        verdict => verdict,
    };
    let (tone, sign) = match verdict {
        Verdict::Converged => ("good", "✓"),
        Verdict::Resharding => ("busy", "→"),
        Verdict::Paused => ("warn", "‖"),
        Verdict::NotConverged => ("warn", "!"),
        Verdict::Outage => ("bad", "✕"),
        Verdict::Stale => ("bad", "?"),
    };
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (agent.cluster) ": " (verdict) " · attache" }
                link rel="icon" href="data:,";
                link rel="stylesheet" href="page.css";
                script src="page.js" defer {}
                noscript { meta http-equiv="refresh" content="5"; }
            }
            body {
                p #unreachable .banner role="alert" hidden {}
                main {
                    header {
                        h1 { (agent.cluster) }
                        span #verdict .verdict .(tone) { (sign) " " (verdict) }
                    }
                    @match report {
                        Ok(report) => (cluster(agent, report, verdict)),
                        Err(why) => {
                            p #stale .banner role="alert" { "The cluster's status is unknown: " (why) "." }
                            (conditions(&[agent.conditions.as_slice(), &agent.node_sees].concat()))
                        }
                    }
                    (events(history))
                    (footer(agent))
                }
            }
        }
    }
}

fn sees(agent: &AgentStatus, reason: Reason) -> bool {
    agent.node_sees.iter().any(|condition| condition.reason == reason)
}

fn cluster(agent: &AgentStatus, report: &Report, verdict: Verdict) -> Markup {
    let status = &*report.status;
    let layout = Layout::of(status);
    let is_past = report.stale.is_some() || verdict != report.verdict();
    let knows_of_a_loss = status.nodes.iter().any(|node| node.role == Standing::Missing);
    let is_news = |own: &&Condition| status.conditions.iter().all(|told| told.reason != own.reason);
    let own =
        agent.conditions.iter().chain(agent.node_sees.iter().filter(|_| is_past || !knows_of_a_loss)).filter(is_news);
    let mut raised: Vec<_> = status.conditions.iter().chain(own).cloned().collect();
    raised.sort();
    html! {
        @if let Some(stale) = report.stale {
            p #stale .banner role="alert" {
                "This status is " (report::duration(report.age)) " old and stale: " (stale) "."
            }
        }
        @if is_past || !report.repeats_a_condition() {
            p #summary { @if is_past { "The leader last said: " } (status.summary) }
        }
        (conditions(&raised))
        @if let Some(risk) = report::exposure(status) {
            p #exposure .card .warn { strong { "At risk:" } " " (risk) "." }
        }
        (facts(status, report.age))
        @if let Some(progress) = &status.progress {
            section #progress {
                h2 { "Moving slots" }
                progress value=(progress.slots_done) max=(progress.slots_total.max(1)) {}
                p { (report::progress(progress)) }
            }
        }
        @if let Some(halted) = &status.halted {
            section #halted {
                h2 { "Slots still to move" }
                progress value=(halted.slots_done) max=(halted.slots_total.max(1)) {}
                p { (report::halted(halted)) }
            }
        }
        (risks(status))
        (nodes::table(status, &layout))
        (nodes::slot_map(status, &layout, agent))
        (nodes::load(&layout))
        (nodes::placement(&layout))
    }
}

fn facts(status: &Status, age: Duration) -> Markup {
    let of = |desired: Option<usize>| html! { @if let Some(desired) = desired { small { " of " (desired) } } };
    let primaries = status.nodes.iter().filter(|node| node.role == Standing::Primary);
    let keys = primaries.fold(0, |sum: u64, node| sum.saturating_add(node.keys));
    html! {
        dl #facts {
            div {
                dt { "Primaries" }
                dd {
                    (status.primaries) (of(status.spec.map(|spec| spec.primaries)))
                    @if status.progress.or(status.halted).is_some() { small { ", slots still to move" } }
                }
            }
            div { dt { "Replicas in sync" } dd { (status.replicas) (of(status.spec.map(|spec| spec.replicas))) } }
            div { dt { "Keys" } dd { (report::count(keys)) } }
            div { dt { "Leader" } dd title=(status.leader.host) { small { (status.leader.address) } } }
            @if let Some(last) = &status.last_backup {
                div { dt { "Latest backup" } dd { (report::age(last.taken_at, status.updated_at)) small { " old" } } }
            }
            div { dt { "Updated" } dd #updated { (report::duration(Duration::from_secs(age.as_secs()))) small { " ago" } } }
        }
    }
}

fn conditions(conditions: &[Condition]) -> Markup {
    html! {
        @if !conditions.is_empty() {
            section #conditions {
                h2 { "Conditions" }
                @for Cause { root, effects } in report::causes(conditions) {
                    @let (tone, word) = if root.is_blocking() { ("bad", "Blocking") } else { ("warn", "Warning") };
                    div .card .(tone) {
                        strong { (word) } " " code { (root.reason) } " " (root.sentence())
                        span .remedy { (root.remedy) "." }
                        @if !effects.is_empty() {
                            details {
                                summary { "Its effects: " (effects.len()) }
                                ul { @for effect in effects { li {
                                    code { (effect.reason) } " " (effect.sentence())
                                    @if let Some(remedy) = report::own_remedy(effect) { span .remedy { (remedy) "." } }
                                } } }
                            }
                        }
                    }
                }
            }
        }
    }
}

/// The findings of `doctor` that are no conditions.
fn risks(status: &Status) -> Markup {
    let mut found = findings::risks(status, status.updated_at);
    found.extend(findings::cautions(status, status.updated_at));
    html! {
        @if !found.is_empty() {
            section #findings {
                h2 { "Findings of " code { "attache doctor" } }
                @for Finding { name, message, remedy, .. } in found {
                    div .card .warn { code { (name) } " " (message) span .remedy { (remedy) "." } }
                }
            }
        }
    }
}

fn events(history: &History) -> Markup {
    html! {
        @if !history.events.is_empty() {
            section #history {
                h2 { "Recent history" }
                div .scroll { table {
                    thead { tr { th { "Started" } th { "Step" } th { "Why" } th { "By" } th .figure { "Took" } } }
                    @for event in history.events.iter().rev().take(EVENTS_SHOWN) {
                        tr {
                            td { (event.started_at) }
                            td .prose {
                                @if event.outcome != EventOutcome::Done { strong { (event.outcome) ": " } }
                                (event.what)
                                @if let Some(error) = &event.error { span .remedy { (error) } }
                            }
                            td .prose { (event.why) }
                            td { (event.by) }
                            td .figure { (report::duration(Duration::from_millis(event.duration_ms))) }
                        }
                    }
                } }
            }
        }
    }
}

fn footer(agent: &AgentStatus) -> Markup {
    html! {
        footer {
            "Served by the agent of " (agent.address) " (" (agent.role) ", "
            @if let Some(why) = &agent.not_ready_because { "not ready: " (why) }
            @else if sees(agent, Reason::ClusterDown) { "cluster_state is fail" }
            @else { "ready" }
            ") · attache " (env!("CARGO_PKG_VERSION")) " · "
            a href="status" { "status" } " · " a href="metrics" { "metrics" }
        }
    }
}
