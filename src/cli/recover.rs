//! `attache recover`: gives lost slots a new, empty owner, on the operator's word.

use anyhow::{Result, bail};

use super::connect::Target;
use super::request::{self, Patience};
use super::{output, read};
use crate::model::{Action, Reason, SlotSet};

/// Put lost slots back into service, empty. Their keys are then gone for good.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  attache status --cluster cache
  attache recover --cluster cache --accept-data-loss

If a disk with the data survives, start its node again instead.")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Confirm that the keys of the lost slots are given up
    // It has no variable: consent that lingers in an environment is none.
    #[arg(long, required = true)]
    accept_data_loss: bool,
    #[command(flatten)]
    patience: Patience,
}

pub async fn run(args: Args) -> Result<()> {
    let store = args.target.store()?;
    let (report, _) = read::latest(&store).await?;
    read::believe(&report)?;
    let status = &*report.status;
    if status.lost_slots.is_empty() {
        match status.conditions.iter().find(|condition| condition.reason == Reason::SlotsUnavailable) {
            Some(condition) => bail!("no slot of {} counts as lost yet: {condition}", store.cluster),
            None => bail!("no slot of {} is lost, so there is nothing to recover", store.cluster),
        }
    }
    if status.paused.is_some() && status.lost_slots == SlotSet::all() {
        bail!("{} is paused, and cannot be formed anew until `attache resume`", store.cluster);
    }
    request::submit(&store, status, Action::Recover { slots: status.lost_slots.clone() }, &args.patience).await?;
    output::say(format!(
        "Given a new owner: {}. `attache wait` returns once they are served.",
        status.lost_slots.describe()
    ))
}
