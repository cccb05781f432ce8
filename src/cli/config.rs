//! `attache config`: shows and changes the settings of every node.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;

use super::connect::Target;
use super::output::{self, Format, Text};
use super::waiting::{ChangeLimit, Waiting};
use super::{Usage, read};
use crate::consul::{Contents, Entry, Key, Store};
use crate::deploy::Progress;
use crate::diagnose::GRANT_RIGHTS;
use crate::model::{
    Address, Reason, RedisSettings, SettingChange, SettingRefusal, SettingsRollout, Standing, Trial, TrialStage,
    Tunable, list,
};

/// How many times a write is tried while others keep changing the key.
const ATTEMPTS: usize = 5;

/// Show or change Redis's settings on every node, with no restart. If Terraform owns the key, change it there.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  attache config --cluster cache show
  attache config --cluster cache set maxmemory-policy allkeys-lru timeout 300
  attache config --cluster cache unset timeout

A change is tried on one node first, and taken back if any node refuses it. `unset` brings back redis.conf's value.")]
pub struct Args {
    action: Action,
    /// For set, names with their values; for unset, names
    #[arg(value_name = "NAME [VALUE]", allow_negative_numbers = true)]
    words: Vec<String>,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    limit: ChangeLimit,
}

#[derive(Clone, Copy, ValueEnum)]
enum Action {
    Show,
    Set,
    Unset,
}

/// One write of the document.
struct Written {
    before: Option<Entry>,
    settings: RedisSettings,
    index: u64,
}

pub async fn run(args: Args) -> Result<()> {
    let store = args.target.store()?;
    let changes = match (args.action, &args.words[..]) {
        (Action::Show, []) => return show(&store, &args.format).await,
        (Action::Set, [_, ..]) => RedisSettings::changes_in(&args.words).map_err(|error| Usage(error.to_string()))?,
        (Action::Unset, [_, ..]) => args.words.iter().map(|name| (name.clone(), None)).collect(),
        _ => bail!(Usage("give show, set NAME VALUE or unset NAME".to_owned())),
    };
    let contents = read::existing(&store).await?;
    let is_running = read::has_agents(&contents);
    ensure!(
        !is_running || contents.status.get().is_none_or(|status| status.settings_index.is_some()),
        "the leader of {} is of the release before, which keeps no settings; finish the upgrade first",
        store.cluster
    );
    let written = write(&store, &contents, &changes).await?;
    let key = store.path(Key::Settings);
    if !is_running {
        return output::say(format!("{key} is written. No agent runs, so the nodes try it when they start."));
    }
    let then = format!("{key} keeps the change, and `attache status` shows how far it has come");
    Waiting::within(args.limit.timeout, &then, async |waiting| {
        let mut refusal = None;
        waiting.until(async || progress(&store, &written, &mut refusal).await).await?;
        let Some(refusal) = refusal else { return Ok(()) };
        take_back(&store, &written).await?;
        waiting.until(async || Ok(is_taken_back(&store.contents(0).await?, &written))).await?;
        Err(anyhow!("nothing has changed, because {refusal}"))
    })
    .await?;
    let contents = store.contents(0).await?;
    let passed_over = passed_over(&contents);
    let nodes = if passed_over.is_empty() { "Every node has" } else { "The nodes have" };
    output::say(format!("{nodes} the settings of {key}."))?;
    passed_over.iter().try_for_each(output::say)
}

fn rollout(contents: &Contents) -> SettingsRollout {
    contents.record.get().map(|record| record.settings.clone()).unwrap_or_default()
}

fn in_force(contents: &Contents) -> RedisSettings {
    rollout(contents).in_force.unwrap_or_default().settings
}

async fn write(store: &Store, contents: &Contents, changes: &[SettingChange]) -> Result<Written> {
    let key = store.path(Key::Settings);
    for _ in 0..ATTEMPTS {
        let before = store.client.get(&key, 0).await?.entries.pop();
        // Consul may have lost the key, whose settings are still in force.
        let old = before.as_ref().map_or(in_force(contents).document()?.into_bytes(), |entry| entry.value.clone());
        let settings = RedisSettings::edited(&old, changes)
            .with_context(|| format!("{key} is left as it is until it is corrected"))?;
        // A name that is in no document and is no setting either is a slip.
        if RedisSettings::parse(&old).is_ok() {
            changes
                .iter()
                .try_for_each(|(name, _)| Tunable::named(name).map(drop))
                .map_err(|error| Usage(error.to_string()))?;
        }
        let mut document = settings.document()?.into_bytes();
        // Consul gives a write a new index only if a byte changes, and only a new index has a refused change tried again.
        if document == old {
            document.push(b'\n');
        }
        if store.client.put_if(&key, document.clone(), before.as_ref().map_or(0, |entry| entry.modify_index)).await? {
            let now = store.client.get(&key, 0).await?.entries.pop().filter(|entry| entry.value == document);
            let index = now
                .with_context(|| format!("{key} has been written again at once; see `attache config show`"))?
                .modify_index;
            return Ok(Written { before, settings, index });
        }
    }
    bail!("{key} kept changing while it was being written; find its other writer")
}

/// Done when every node has the settings, or one has refused them.
async fn progress(store: &Store, written: &Written, refusal: &mut Option<String>) -> Result<Progress> {
    let contents = store.contents(0).await?;
    match rollout(&contents) {
        SettingsRollout { in_force: Some(revision), trial: None, .. } if revision.settings == written.settings => {
            return Ok(Progress::Done);
        }
        SettingsRollout { trial: Some(Trial { revision, stage: TrialStage::Refused { node, why } }), .. }
            if revision.number == written.index =>
        {
            let remedy = if why == SettingRefusal::Denied { format!(". {GRANT_RIGHTS}") } else { String::new() };
            *refusal = Some(format!("Redis at {node} {why}{remedy}"));
            return Ok(Progress::Done);
        }
        _ => {}
    }
    ensure!(
        contents.settings.as_ref().is_some_and(|entry| entry.modify_index == written.index),
        "{} has been written again meanwhile; see `attache config show`",
        store.path(Key::Settings)
    );
    let report = read::report(store, &contents).and_then(|report| read::believe(&report).map(|()| report));
    Ok(Progress::Waiting(report.map_or_else(
        |error| error.to_string(),
        |report| {
            let behind = report.status.conditions.iter().find(|condition| condition.reason == Reason::NodeBehind);
            behind.map_or(report.status.summary.clone(), |condition| condition.message.clone())
        },
    )))
}

async fn take_back(store: &Store, written: &Written) -> Result<()> {
    let key = store.path(Key::Settings);
    match &written.before {
        Some(before) => store.client.put_if(&key, before.value.clone(), written.index).await?,
        None => store.client.delete_if(&key, written.index).await?,
    };
    Ok(())
}

fn is_taken_back(contents: &Contents, written: &Written) -> Progress {
    let states =
        contents.members.iter().filter(|member| member.problem.is_none()).filter_map(|member| member.live.as_ref());
    match states.filter(|state| state.settings.revision == written.index).count() {
        0 => Progress::Done,
        nodes => Progress::Waiting(format!("the change was refused, and {nodes} nodes have yet to take it back")),
    }
}

/// A sentence for each kind of node that the settings do not reach.
fn passed_over(contents: &Contents) -> Vec<String> {
    let states =
        || contents.members.iter().filter_map(|member| Some((&member.address, &member.live.as_ref()?.settings)));
    let unknown: BTreeSet<_> = states().flat_map(|(_, state)| &state.unknown).collect();
    let lacking = unknown.into_iter().map(|name| {
        let nodes = states().filter(|(_, state)| state.unknown.contains(name)).map(|(address, _)| address);
        format!("These run a release that has no {name}: {}.", list(nodes.collect(), ToString::to_string))
    });
    let rows = contents
        .status
        .get()
        .into_iter()
        .flat_map(|status| &status.nodes)
        .filter(|node| node.role != Standing::Refused);
    let is_reached = |address: &Address| {
        contents.members.iter().any(|one| one.address == *address && one.problem.is_none() && one.live.is_some())
    };
    let away: Vec<_> = rows.filter_map(|node| node.address.as_ref()).filter(|address| !is_reached(address)).collect();
    let away = (!away.is_empty()).then(|| {
        format!("These get them once they run with an agent of this release: {}.", list(away, ToString::to_string))
    });
    lacking.chain(away).collect()
}

async fn show(store: &Store, format: &Format) -> Result<()> {
    let (contents, key) = (read::existing(store).await?, store.path(Key::Settings));
    let written = contents.settings.as_ref().and_then(|entry| RedisSettings::parse(&entry.value).ok());
    let settings = if contents.record.get().is_some() { in_force(&contents) } else { written.unwrap_or_default() };
    format.print(&settings, || {
        let mut text = Text::default();
        if settings.is_empty() {
            text.line(format!("No setting of {key} is in force, so every node has those of its redis.conf."));
        }
        let value = |value: &String| if value.is_empty() { "\"\"".to_owned() } else { value.clone() };
        text.table(["SETTING", "VALUE"], settings.0.iter().map(|(name, own)| [name.clone(), value(own)]));
        text.gap();
        let conditions = contents.status.get().into_iter().flat_map(|status| &status.conditions);
        let about_them = conditions.filter(|one| matches!(one.reason, Reason::SettingsInvalid | Reason::NodeBehind));
        text.conditions(&about_them.cloned().collect::<Vec<_>>());
        passed_over(&contents).iter().filter(|_| !settings.is_empty()).for_each(|line| text.line(line));
        text
    })
}
