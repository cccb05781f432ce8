//! One run: the cluster forms, the events strike, the trouble stops, and the cluster must come to rest.

use std::time::Duration;

use tokio::runtime::{Builder, RngSeed, UnhandledPanic};
use tokio::task::LocalSet;
use tokio::time::sleep;
use tracing::subscriber::NoSubscriber;

use super::checks::rules::{Rule, Verdict};
use super::redis::{KEY_COUNT, Life};
use super::world::{World, enter, leave, with};

/// How long after the last event, or the last upgrade by hand, the cluster must have converged.
const BOUND: Duration = Duration::from_secs(400);
/// How long it must then plan nothing: past the grace period, and past Redis's ban if a node was forgotten.
const REST: [Duration; 2] = [Duration::from_secs(15), Duration::from_secs(70)];
/// Redis's own, and a longer one for when all wait.
const TICKS: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(400)];
const RESTLESS: Duration = Duration::from_secs(8);

impl World {
    /// Runs to the end, or to the first rule that is broken. Gives the world as it is then.
    pub fn run(self) -> (Self, Verdict) {
        self.run_with(play())
    }

    /// Runs the agents on a paused clock until `story` ends.
    pub fn run_with<T>(mut self, story: impl Future<Output = T>) -> (Self, T) {
        let seed = self.net.dice.u64(..);
        fastrand::seed(seed);
        let mut builder = Builder::new_current_thread();
        builder.enable_time().start_paused(true).rng_seed(RngSeed::from_bytes(&seed.to_be_bytes()));
        let runtime = builder.unhandled_panic(UnhandledPanic::ShutdownRuntime).build().unwrap();
        let mut agents = LocalSet::new();
        agents.unhandled_panic(UnhandledPanic::ShutdownRuntime);
        let _log = match self.net.trace.is_kept() {
            true => tracing::subscriber::set_default(log()),
            false => tracing::subscriber::set_default(NoSubscriber::new()),
        };
        agents.block_on(&runtime, async {
            enter(self);
            let outcome = story.await;
            (leave(), outcome)
        })
    }

    fn tick(&mut self) -> Verdict {
        self.net.tick();
        self.consul.advance(self.net.now);
        self.update_ledger();
        self.judge_health()?;
        self.judge_holds()?;
        self.schedule()?;
        self.withdraw_old_request();
        self.go_on_by_hand();
        self.tend_neighbour();
        if self.is_restless() || self.net.chance(0.3) {
            let key = self.net.dice.usize(..KEY_COUNT);
            self.write(key);
        }
        if let Some(key) = self.followed_key {
            let holders = self.ours().into_iter().map(|at| &self.net[at]).filter(|server| server.keys[key] > 0);
            let values: Vec<_> = holders.map(|server| format!("{:?}={:b}", server.id, server.keys[key])).collect();
            self.net.trace.note_change(self.net.now, "key", values.join(" "));
        }
        self.violation.take().map_or(Ok(()), Err)
    }

    fn is_restless(&self) -> bool {
        self.net.now - self.disturbed_at.max(self.progress_at) < RESTLESS || !self.net.cuts.is_empty()
    }
}

/// Adds the agents' own log to the trace.
fn log() -> impl tracing::Subscriber {
    struct ToTrace;
    impl std::io::Write for ToTrace {
        fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
            with(|world| {
                world.net.note(format_args!("log: {:.260}", String::from_utf8_lossy(line).trim()));
                let mut agents = world.allocations.iter().filter_map(|allocation| allocation.agent.as_ref());
                if let Some(author) = agents.find(|agent| agent.process.is_current()) {
                    author.process.state().lines_logged += 1;
                }
            });
            Ok(line.len())
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    tracing_subscriber::fmt().with_ansi(false).with_target(false).without_time().with_writer(|| ToTrace).finish()
}

async fn play() -> Verdict {
    with(World::scale);
    // The other runs are struck while they form.
    if with(|world| world.net.chance(0.9)) {
        converge().await?;
        with(|world| (0..KEY_COUNT).for_each(|key| world.write(key)));
        tick().await?;
    }
    while with(|world| world.events_left > 0) {
        let next = with(|world| {
            world.strike();
            world.events_left -= 1;
            world.net.now + world.time_to_next_event()
        });
        // The next event is likelier while slots are open.
        let is_due = |world: &mut World| {
            let is_open = world.net.servers.iter().any(|server| server.life == Life::Running && server.has_marks());
            !world.has_twins() && (next <= world.net.now || (is_open && world.net.chance(0.05)))
        };
        while !with(is_due) {
            tick().await?;
        }
    }
    // An armed fault still waits for the work that the last event has caused.
    let end = with(|world| world.net.now + RESTLESS);
    while with(|world| !world.armed_faults.is_empty() && world.net.now < end) {
        tick().await?;
    }
    with(World::tidy_up);
    converge().await?;
    rest().await?;
    with(|world| {
        (world.tally.writes, world.tally.excused) = (world.ledger.writes().into(), world.ledger.excused);
        world.tally.seconds = world.net.now.as_secs();
        world.ledger.verify(&world.net, &world.ours()).or_else(|(key, loss)| {
            world.followed_key = Some(key);
            Rule::Promise.broken(loss)
        })
    })
}

/// Lets a moment pass, in which the servers, Consul, the scheduler and the clients go on.
pub async fn tick() -> Verdict {
    sleep(TICKS[usize::from(!with(|world| world.is_restless()))]).await;
    with(World::tick)
}

async fn converge() -> Verdict {
    let start = with(|world| world.net.now);
    loop {
        tick().await?;
        let state = with(|world| {
            let is_reported = world.converged_at.is_some_and(|at| at > world.disturbed_at);
            let reported = is_reported.then_some(()).ok_or("the leader does not say so".to_owned());
            world.is_undisturbed().and_then(|()| world.is_converged()).and(reported)
        });
        match state {
            Ok(()) => return Ok(()),
            Err(why) if with(|world| world.net.now > start.max(world.upgraded_at) + BOUND) => {
                return Rule::Convergence.broken(why);
            }
            Err(_) => {}
        }
    }
}

/// A converged cluster stays so. Its leader may still spread primaries, but must then plan nothing.
async fn rest() -> Verdict {
    let start = with(|world| world.net.now);
    while with(|world| world.net.now - world.worked_at.max(start) < REST[usize::from(world.ledger.has_forgotten())]) {
        tick().await?;
        if with(|world| world.net.now > start + BOUND) {
            return Rule::Convergence.broken("the leader never stops planning");
        }
    }
    with(|world| world.is_converged()).or_else(|why| Rule::Convergence.broken(format!("at rest, {why}")))
}
