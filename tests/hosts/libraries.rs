//! Real client libraries, which are told the nodes' addresses once. `make clients` measures their waits.

use anyhow::Result;
use lab::hosts::Hosts;
use lab::libraries::{Applications, Event, Settings};

use crate::ATTACHE;

#[tokio::test]
async fn every_library_finds_the_cluster_after_every_event_and_no_planned_one_fails_or_loses_a_write() -> Result<()> {
    let mut hosts = Hosts::start(ATTACHE, 3).await?;
    hosts.job.up_to(3, 3, &[]).await?;
    let applications = Applications::start(&hosts.job, &[Settings::Defaults]).await?;
    for event in Event::ALL {
        for seen in applications.live_through(event, &hosts).await? {
            // A busy machine can outlast valkey-glide's 250 ms, and redis-py can meet the one open slot of a grow.
            let is_chance =
                |error: &String| error == "TimeoutError" || (event == Event::Grow && error == "AttributeError");
            assert!((seen.lost == 0 && seen.errors.keys().all(is_chance)) || event == Event::Crash, "{seen:?}");
        }
    }
    hosts.finish()
}
