//! Real client libraries, which are told the nodes' addresses once. `make clients` measures their waits.

use anyhow::Result;
use lab::hosts::Hosts;
use lab::libraries::{Applications, Event, Settings};

use crate::ATTACHE;

#[tokio::test]
async fn every_library_finds_the_cluster_after_every_event_and_no_planned_one_loses_a_write() -> Result<()> {
    let mut hosts = Hosts::start(ATTACHE, 3).await?;
    hosts.job.resize(3, 3).await?;
    let applications = Applications::start(&hosts.job, &[Settings::Defaults]).await?;
    for event in Event::ALL {
        for seen in applications.live_through(event, &mut hosts).await? {
            assert!(seen.lost == 0 || event == Event::Crash, "{seen:?}");
        }
    }
    hosts.finish()
}
