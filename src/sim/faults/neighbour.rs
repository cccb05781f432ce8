//! A second cluster, under another name and with an agent of its own. It asks for one primary and no replica, so if it
//! ever took the first cluster for its own, it would shrink it.

use super::Neighbour;
use crate::model::{NodeId, Plan, Spec};
use crate::sim::checks::rules::{Rule, Verdict, describe};
use crate::sim::nomad::State;
use crate::sim::redis::At;
use crate::sim::world::World;

impl World {
    /// An agent with the wrong `--cluster` is started beside one of our nodes.
    pub fn start_neighbour(&mut self, beside: At) {
        let cluster = format!("other-{}", self.tally.events);
        self.consul.write_spec(&cluster, &Spec::new(1, 0).unwrap().document().unwrap());
        let until = self.net.now + self.net.up_to(30_000);
        self.neighbour = Some(Neighbour { agent: self.start_agent(beside, &cluster), until });
        self.tend_neighbour();
    }

    /// A node and its agent die, and an empty node of the neighbour starts on their address at once.
    pub fn reuse_address(&mut self, at: At) {
        self.lose(at);
        let other = self.place(0);
        self.net.take_port(other, at);
        let allocation = &mut self.allocations[other];
        (allocation.stranger, allocation.state, allocation.timers) = (true, State::Ended, Vec::new());
        self.start_neighbour(other);
    }

    /// Stops the neighbour when its time is up.
    pub fn tend_neighbour(&mut self) {
        let Some(Neighbour { agent, until }) = &self.neighbour else { return };
        let (at, allocation) = (agent.process.at, &self.allocations[agent.process.at]);
        // A cluster that has no agents, and a node that is alone, are anybody's to take.
        let is_attended =
            self.net.clients.values().any(|one| one.server == at && one.name.starts_with("attache-agent:cache:"));
        let is_ours = allocation.agent.is_some() && is_attended && self.net[at].rows.len() > 1;
        if *until <= self.net.now || !(is_ours || allocation.state == State::Ended && allocation.stranger) {
            if allocation.stranger {
                self.net.kill(at);
            }
            self.neighbour = None;
        }
    }

    pub fn judge_neighbour(&mut self, plan: &Plan) -> Verdict {
        self.tend_neighbour();
        let is_ours = |id: &NodeId| self.net.find((*id).into()).is_some_and(|at| !self.allocations[at].stranger);
        if self.neighbour.is_none() {
            Ok(())
        } else if plan.record.iter().flat_map(|record| record.nodes.keys()).any(is_ours) {
            Rule::OneCluster.broken("the neighbour takes our nodes into its record")
        } else if let Some(planned) = plan.steps.iter().find(|one| one.step.names().iter().any(is_ours)) {
            Rule::OneCluster.broken(format!("the neighbour would {}", describe(&planned.step)))
        } else {
            Ok(())
        }
    }
}
