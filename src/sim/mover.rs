//! A model of the slot mover: the same commands and checks in the same order, to be cut off between any two.

use std::time::Duration;

use super::observe::view;
use super::redis::{At, Id, KEY_COUNT, Life, Mark, Network, Reply, holds, require, slot_of};
use crate::model::{SlotSet, Transfer, TransferKind};

/// How long a node may be silent before the move fails.
const PATIENCE: Duration = Duration::from_secs(15);
const RECHECK_AFTER: Duration = Duration::from_secs(1);
/// Longer than a stop may take.
const HEAVY_SLOT: Duration = Duration::from_secs(30);

/// One transfer under way.
pub struct Move {
    pub transfer: Transfer,
    pub halted: bool,
    /// How it ended, once it has.
    pub outcome: Option<Reply>,
    source: At,
    target: At,
    replicas: Vec<At>,
    left: SlotSet,
    window: SlotSet,
    next: Phase,
    waiting_since: Duration,
    /// When the two ends were last seen to be in their roles.
    checked: Duration,
    heavy: Option<usize>,
    opened: Duration,
    /// How many failovers its ends had seen when it connected to them.
    failovers: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Choose,
    Import,
    Migrate,
    /// From this key on.
    Drain(usize),
    /// The last checks, and at once the close on the target.
    Confirm,
    CloseSource,
}

impl Move {
    pub fn new(transfer: Transfer, source: At, target: At, replicas: Vec<At>, net: &Network) -> Self {
        let (now, failovers) = (net.now, net[source].failovers + net[target].failovers);
        let (left, window) = (transfer.slots.clone(), SlotSet::default());
        Self {
            transfer,
            halted: false,
            outcome: None,
            source,
            target,
            replicas,
            left,
            window,
            next: Phase::Choose,
            waiting_since: now,
            checked: now,
            heavy: None,
            failovers,
            opened: now,
        }
    }

    pub fn ends(&self) -> [At; 2] {
        [self.source, self.target]
    }

    /// Takes the next phase, or waits for a node that is silent. The key after `heavy` takes long to follow it.
    pub fn advance(&mut self, net: &mut Network, heavy: Option<usize>) {
        self.heavy = heavy;
        let halts = self.halted && self.transfer.kind == TransferKind::Fresh;
        self.outcome = match self.outcome {
            None if self.next == Phase::Choose && (self.left.is_empty() || halts) => Some(Ok(())),
            None => self.take_phase(net).err().map(Err),
            ended => ended,
        };
    }

    fn take_phase(&mut self, net: &mut Network) -> Reply {
        let (from, to) = (Id::from(self.transfer.from), Id::from(self.transfer.to));
        let (source, target) = (self.source, self.target);
        let nodes = || [source, target].into_iter().chain(self.replicas.iter().copied());
        require(nodes().all(|at| net[at].life != Life::Down), "a connection closed")?;
        require(net[source].failovers + net[target].failovers == self.failovers, "a failover closed a connection")?;
        require((net[source].id, net[target].id) == (from, to), "a node has changed")?;
        let behind = self.next == Phase::Confirm && !self.replicas.iter().all(|&replica| net.catch_up(replica));
        if behind || nodes().any(|at| net[at].life == Life::Paused) {
            require(self.replicas.iter().all(|&replica| net[replica].in_sync()), "a replica is behind")?;
            return require(net.now - self.waiting_since < PATIENCE, "a node is silent");
        }
        if matches!(self.next, Phase::Drain(_)) && net.now - self.checked > RECHECK_AFTER {
            self.checked = net.now;
            self.ensure_undisturbed(net, from, to)?;
        }
        self.waiting_since = net.now;
        self.next = match self.next {
            Phase::Choose => self.choose(net, to)?,
            Phase::Import => {
                self.opened = net.now;
                let imported = self.window.minus(net[target].slots());
                let uncredited = imported.minus(&credited(net, target, from));
                for (slots, mark) in [(uncredited, Mark::Owner(from)), (imported, Mark::Importing(from))] {
                    if !slots.is_empty() {
                        net.mark(target, &slots, mark)?;
                    }
                }
                Phase::Migrate
            }
            Phase::Migrate => net.mark(source, &self.window, Mark::Migrating(to)).map(|()| Phase::Drain(0))?,
            Phase::Drain(first) => {
                let mut keys = (first..KEY_COUNT).filter(|&key| net[source].keys[key] > 0 && holds(&self.window, key));
                let held_back = self.heavy.map(|key| key + 1).filter(|_| net.now < self.opened + HEAVY_SLOT);
                let batch: Vec<_> = keys.clone().take(3).take_while(|&key| Some(key) != held_back).collect();
                let next = keys.nth(batch.len()).map_or(Phase::Confirm, Phase::Drain);
                batch.into_iter().try_for_each(|key| net.migrate(source, target, key))?;
                next
            }
            Phase::Confirm => self.ensure_undisturbed(net, from, to).and_then(|()| self.close_target(net, to))?,
            Phase::CloseSource => {
                if net[source].follows() != Some(to) {
                    net.mark(source, &self.window, Mark::Owner(to))?;
                }
                net.note(format_args!("mover: {:?} went from {from:?} to {to:?}", self.window));
                self.left = self.left.minus(&self.window);
                Phase::Choose
            }
        };
        Ok(())
    }

    fn choose(&mut self, net: &mut Network, to: Id) -> Result<Phase, &'static str> {
        self.window = self.left.minus(net[self.source].slots());
        if self.window.is_empty() {
            let heavy: SlotSet = self.heavy.map(slot_of).into_iter().collect();
            self.window = match self.left.minus(&heavy).take(1) {
                small if net[self.target].slots().is_empty() && !small.is_empty() => small,
                _ => self.left.clone().take(net.dice.usize(1_000..4_000)),
            };
            return Ok(Phase::Import);
        }
        let imported = self.window.minus(net[self.target].slots());
        let handed_over = imported.minus(&credited(net, self.source, to)).is_empty();
        require(imported.is_empty() || self.transfer.kind == TransferKind::Repair && handed_over, "reassigned")?;
        self.close_target(net, to)
    }

    fn close_target(&self, net: &mut Network, to: Id) -> Result<Phase, &'static str> {
        net.mark(self.target, &self.window, Mark::Owner(to)).map(|()| Phase::CloseSource)
    }

    fn ensure_undisturbed(&self, net: &Network, from: Id, to: Id) -> Reply {
        let (source, target) = (&net[self.source], &net[self.target]);
        let all = [
            source.migrating.get(&to).cloned().unwrap_or_default(),
            source.slots().clone(),
            credited(net, self.target, from).union(target.slots()),
            target.importing.get(&from).into_iter().chain([target.slots()]).collect(),
        ];
        let (own, other) = (view(source), view(target));
        require(!other.shows_successor(from.into(), &own) && !own.shows_successor(to.into(), &other), "succeeded")?;
        require(all.iter().all(|slots| self.window.minus(slots).is_empty()), "reassigned")
    }
}

/// The slots that one server believes a node to own.
fn credited(net: &Network, viewer: At, node: Id) -> SlotSet {
    net[viewer].rows.get(&node).map(|row| row.slots.clone()).unwrap_or_default()
}
