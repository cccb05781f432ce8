//! A second cluster, under another name and with agents of its own. It asks for one primary and no replica, so if it
//! ever took the first cluster for its own, it would shrink it.

use std::time::Duration;

use super::observe::{Observer, address};
use super::redis::At;
use super::rules::{Rule, Verdict, describe};
use super::scheduler::State;
use super::world::World;
use crate::model::{AgentId, Member, Record, Spec, SpecState, StoredRecord};
use crate::plan::plan;

pub struct Neighbour {
    /// The server that its agent sits beside.
    pub beside: At,
    /// When the operator stops it.
    pub until: Duration,
    record: Option<Record>,
    observer: Observer,
}

impl World {
    /// An agent with the wrong `--cluster` is started beside one of our nodes.
    pub(super) fn misname(&mut self, beside: At) {
        let until = self.net.now + self.net.up_to(60_000);
        let mut observer = Observer::default();
        observer.is_foreign = true;
        self.neighbour = Some(Neighbour { beside, until, record: None, observer });
    }

    /// A node and its agent die, and an empty node of the neighbour starts on their address at once.
    pub(super) fn reuse_address(&mut self, at: At) {
        self.lose(at);
        let other = self.place(0);
        self.net.take_port(other, at);
        let allocation = &mut self.allocations[other];
        (allocation.stranger, allocation.state, allocation.timers) = (true, State::Ended, Vec::new());
        self.misname(other);
    }

    /// One turn of the neighbour's leader.
    pub(super) fn run_neighbour(&mut self) -> Verdict {
        let Some(neighbour) = &self.neighbour else { return Ok(()) };
        let (at, allocation) = (neighbour.beside, &self.allocations[neighbour.beside]);
        // A cluster that has no agents, and a node that is alone, are anybody's to take.
        let is_ours = allocation.agent.is_some() && self.net[at].rows.len() > 1;
        if neighbour.until <= self.net.now || !(is_ours || allocation.state == State::Ended && allocation.stranger) {
            if allocation.stranger {
                self.net.kill(at);
            }
            self.neighbour = None;
            return Ok(());
        }
        let member = Member {
            agent: AgentId("neighbour".into()),
            address: address(self.net[at].port),
            node: Some(self.net[at].id.into()),
            host: "neighbour".into(),
            zone: None,
            index: Some(0),
            allocation: None,
            leaving: false,
            returns: false,
            problem: None,
            doubt: None,
            certificate_expiry: None,
            disk_space: None,
            page: None,
            unwatched: Vec::new(),
        };
        let record = neighbour.record.clone().map_or(StoredRecord::None, StoredRecord::Present);
        let spec = SpecState { good: Spec::new(1, 0).ok(), ..SpecState::default() };
        let Some(mut observer) = self.neighbour.as_mut().map(|neighbour| std::mem::take(&mut neighbour.observer))
        else {
            return Ok(());
        };
        let snapshot = observer.look(self, vec![member], record, spec, &[], |_| ());
        let plan = self.sabotage.map_or_else(|| plan(&snapshot), |sabotage| sabotage.plan(&snapshot));
        let is_ours = |id| self.net.find(id).is_some_and(|at| !self.allocations[at].stranger);
        if plan.record.iter().flat_map(|record| record.nodes.keys()).any(|id| is_ours((*id).into())) {
            return Rule::OneCluster.broken("the neighbour takes our nodes into its record");
        }
        if let Some(planned) = plan.steps.iter().find(|one| one.step.names().iter().any(|id| is_ours((*id).into()))) {
            return Rule::OneCluster.broken(format!("the neighbour would {}", describe(&planned.step)));
        }
        for planned in &plan.steps {
            let _ = self.execute(&planned.step, &snapshot, &mut Vec::new());
        }
        if let Some(neighbour) = &mut self.neighbour {
            (neighbour.observer, neighbour.record) = (observer, plan.record.or(neighbour.record.take()));
        }
        Ok(())
    }
}
