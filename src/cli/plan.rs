//! `attache plan`: what a spec would do to the cluster, by the leader's own planner. It writes nothing.

use anyhow::Result;
use serde_json::{Value, json};

use super::connect::Target;
use super::output::{Format, Text};
use super::{Usage, read};
use crate::diagnose::{self, Preview, PreviewMove};
use crate::model::{Balance, NodeId, Spec, Status};
use crate::report::{self, name_of};

/// Preview the present spec, or other counts, without changing anything.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  attache plan --cluster cache
  attache plan --cluster cache --primaries 4 --replicas 4
  attache plan --cluster cache --balance memory

Keys and bytes are estimates, from the leader's sample of each slot.")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    format: Format,
    /// The number of shards to preview
    #[arg(long, env = "ATTACHE_PRIMARIES", value_name = "N", requires = "replicas")]
    primaries: Option<usize>,
    /// The number of replicas in all to preview
    #[arg(long, env = "ATTACHE_REPLICAS", value_name = "N", requires = "primaries")]
    replicas: Option<usize>,
    /// What to share out evenly, in place of what the spec says: slots or memory
    #[arg(long, env = "ATTACHE_BALANCE", value_name = "BY", value_parser = balance)]
    balance: Option<Balance>,
}

fn balance(word: &str) -> Result<Balance, &'static str> {
    serde_json::from_value(word.to_lowercase().into()).map_err(|_| "it must be slots or memory")
}

pub async fn run(args: Args) -> Result<()> {
    let given = args.primaries.zip(args.replicas).map(|(primaries, replicas)| Spec::new(primaries, replicas));
    let given = given.transpose().map_err(|error| Usage(error.to_string()))?;
    let store = args.target.store()?;
    let (report, contents) = read::measured(&store).await?;
    read::believe(&report)?;
    let status = &*report.status;
    read::whole(status)?;
    let spec = match (given, status.spec) {
        (Some(Spec { primaries, replicas, .. }), Some(present)) => Spec { primaries, replicas, ..present },
        (Some(given), None) => given,
        (None, _) => read::spec(&store, &contents)?,
    };
    let spec = Spec { balance: args.balance.unwrap_or(spec.balance), ..spec };
    let preview = diagnose::preview(status, spec);
    args.format.print(&document(spec, &preview), || text(status, spec, &preview))
}

fn document(spec: Spec, preview: &Preview) -> Value {
    json!({
        "spec": spec,
        "nodes_missing": preview.nodes_missing,
        "joining": preview.joining,
        "failovers": preview.failovers.iter().map(|(from, to)| json!({ "from": from, "to": to })).collect::<Value>(),
        "moves": preview.moves,
        "spares": preview.spares,
        "evicted": { "keys": preview.evicted.keys, "bytes": preview.evicted.bytes },
        "conditions": preview.conditions,
    })
}

fn text(status: &Status, spec: Spec, preview: &Preview) -> Text {
    let Preview { failovers, moves, spares, joining, nodes_missing, evicted, conditions } = preview;
    let name = |id: &NodeId| name_of(*id, status);
    let mut text = Text::default();
    let Status { cluster, primaries, replicas, .. } = status;
    text.line(format!(
        "{cluster}: primaries {primaries} -> {}, replicas {replicas} -> {}",
        spec.primaries, spec.replicas
    ));
    text.gap();
    text.conditions(conditions);
    text.gap();
    if *nodes_missing > 0 {
        text.line(format!("Nodes to start: {nodes_missing}. The rest is previewed as if they ran."));
    }
    joining.iter().for_each(|id| text.line(format!("Joins: {}", name(id))));
    failovers.iter().for_each(|(from, to)| text.line(format!("Fails over: {} -> {}", name(from), name(to))));
    spares.iter().for_each(|id| text.line(format!("Becomes a spare: {}", name(id))));
    if moves.is_empty() {
        text.line("No slot moves.");
        return text;
    }
    let row =
        |from, to, slots, keys, bytes| [from, to, report::count(slots), report::count(keys), report::bytes(bytes)];
    let rows = moves.iter().map(|PreviewMove { from, to, slots, keys, bytes }| {
        row(name(from), to.as_ref().map_or("a new shard".to_owned(), name), *slots as u64, *keys, *bytes)
    });
    let sum = |of: fn(&PreviewMove) -> u64| moves.iter().map(of).fold(0, u64::saturating_add);
    let (slots, keys, bytes) = (sum(|one| one.slots as u64), sum(|one| one.keys), sum(|one| one.bytes));
    text.gap();
    text.table(
        ["FROM", "TO", ">SLOTS", ">~KEYS", ">~DATA"],
        rows.chain([row("in all".to_owned(), String::new(), slots, keys, bytes)]),
    );
    if evicted.bytes > 0 {
        let (keys, bytes) = (report::count(evicted.keys), report::bytes(evicted.bytes));
        text.gap();
        text.line(format!("To make room, the targets evict about {keys} keys ({bytes})."));
    }
    text
}
