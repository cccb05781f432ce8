//! `attache scale`: writes new counts into the spec.

use std::cmp::Ordering;
use std::io::Write;

use anyhow::{Context, Result, bail};

use super::connect::Target;
use super::{Usage, output, read};
use crate::consul::{Contents, Key, Store};
use crate::model::{Reason, Spec, SpecError};

/// How many times a write is tried while others keep changing the key.
const ATTEMPTS: usize = 5;

/// Write new counts to the spec, and keep its other settings. If Terraform owns the key, change it there.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  attache scale --cluster cache --primaries 4 --replicas 4

The leader then sets the job's count. If the job has steer=false, do that yourself: to grow, raise it afterwards; to
shrink, lower it only after `attache wait --for drained`.")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// The number of shards
    #[arg(long, env = "ATTACHE_PRIMARIES", value_name = "N")]
    primaries: usize,
    /// The number of replicas in all, not for each primary
    #[arg(long, env = "ATTACHE_REPLICAS", value_name = "N")]
    replicas: usize,
}

pub async fn run(args: Args) -> Result<()> {
    let wanted = Spec::new(args.primaries, args.replicas).map_err(|error| Usage(error.to_string()))?;
    let store = args.target.store()?;
    let key = store.path(Key::Scaling);
    let Some(Replaced { spec, contents }) = write(&store, wanted).await? else {
        return output::say(format!("{key} already asks for {wanted}."));
    };
    if !read::exists(&contents)
        && let Some(others) = read::others(&store).await
    {
        output::note(format!("\"{}\" is a new cluster. The others on this Consul: {others}", store.cluster));
    }
    let was = spec.map(|before| format!(" (it was {before})")).unwrap_or_default();
    output::say(format!("{key} now asks for {wanted}{was}."))?;
    output::say(next_step(&contents, wanted.total()))
}

/// What a write of the spec found.
pub struct Replaced {
    /// The earlier spec, if it had other counts.
    spec: Option<Spec>,
    contents: Contents,
}

/// Writes the counts by check-and-set. `None` if the spec has them already.
pub async fn write(store: &Store, wanted: Spec) -> Result<Option<Replaced>> {
    let key = store.path(Key::Scaling);
    for _ in 0..ATTEMPTS {
        let contents = store.contents(0).await?;
        let entry = store.client.get(&key, 0).await?.entries.pop();
        let (old, index) = entry.map_or((Vec::new(), 0), |entry| (entry.value, entry.modify_index));
        let before = Spec::parse(&old).ok();
        let same = before.is_some_and(|old| (old.primaries, old.replicas) == (wanted.primaries, wanted.replicas));
        let document = match same {
            true if !is_doubted(&contents, index) => return Ok(None),
            // Consul gives a write a new index only if a byte changes, and only a new index ends the doubt.
            true => [old.as_slice(), b"\n"].concat(),
            false => rewritten(&key, &old, wanted, &contents)?.into_bytes(),
        };
        if store.client.put_if(&key, document, index).await? {
            return Ok(Some(Replaced { spec: before.filter(|_| !same), contents }));
        }
    }
    bail!("{key} kept changing while it was being written; find its other writer")
}

/// The document with the new counts. One that is past the limits cannot be read at all, so it is saved to a file, and
/// the other settings come from the last good spec.
fn rewritten(key: &str, old: &[u8], wanted: Spec, contents: &Contents) -> Result<String> {
    let error = match Spec::rewrite(old, wanted.primaries, wanted.replicas) {
        Ok(document) => return Ok(document),
        Err(error @ (SpecError::TooLarge(_) | SpecError::TooComplex)) => error,
        Err(error) => bail!("{key} is left as it is until it is corrected or deleted: {error}"),
    };
    let save = || {
        let mut file = tempfile::Builder::new().prefix("attache-scaling-").suffix(".yaml").tempfile()?;
        file.write_all(old)?;
        anyhow::Ok(file.keep()?.1)
    };
    let path = save().with_context(|| format!("{key} is left as it is, since no copy can be saved; set TMPDIR"))?;
    output::note(format!("{key}: {error}. It is replaced, and saved as {}.", path.display()));
    let last = contents.record.get().and_then(|record| record.spec).unwrap_or(wanted);
    Ok(Spec { primaries: wanted.primaries, replicas: wanted.replicas, ..last }.document()?)
}

/// Whether agents refuse the document at `index` because it came back with a restore of Consul.
fn is_doubted(contents: &Contents, index: u64) -> bool {
    let members = contents.members.iter().filter_map(|member| member.doubt);
    let mut doubts = members.chain(contents.record.get().and_then(|record| record.doubt));
    let mut conditions = contents.status.get().into_iter().flat_map(|status| &status.conditions);
    doubts.any(|doubt| doubt.index == index) || conditions.any(|condition| condition.reason == Reason::SpecRewound)
}

fn next_step(contents: &Contents, total: usize) -> String {
    let job = contents.status.get().and_then(|status| status.job.as_ref()).filter(|_| !contents.members.is_empty());
    let command = job.map(|job| format!(" with {}", job.name.scale_command(total))).unwrap_or_default();
    match contents.members.len().cmp(&total) {
        Ordering::Equal => "Next: run `attache wait`.".to_owned(),
        _ if job.is_some_and(|job| job.steered) => {
            format!(
                "The leader sets the job's count to {total}. `attache wait` returns when the cluster has its shape."
            )
        }
        Ordering::Less => format!("Next: set the job's count to {total}{command}, then run `attache wait`."),
        Ordering::Greater => {
            format!("Next: run `attache wait --for drained`, and only then lower the job's count to {total}{command}.")
        }
    }
}
