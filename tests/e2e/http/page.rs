//! The page at `/`, in a real browser. Its screenshots are left in target/tmp/.

use std::path::Path;

use anyhow::{Result, ensure};
use lab::browser::Browser;
use lab::{Cluster, Disk, Server, Workload, eventually};

use crate::ATTACHE;

const MARKUP: &str = "<img src=x onerror=alert(1)><b>\"&";
const PROGRESS: &str = "document.querySelector('#progress progress')?.position";

#[tokio::test]
async fn a_followers_page_shows_a_scale_out_as_it_happens() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.server = Server::Redis8;
    cluster.defaults.flags.set("--migration", "atomic");
    cluster.defaults.redis.extra.push("maxmemory 16mb".into());
    cluster.set_spec(3, 3).await?;
    add_in_zones(&mut cluster, 6).await?;
    cluster.converged().await?;
    cluster.load(20_000).await?;
    let leader = cluster.leader().await?;
    let url = format!("http://{}/", cluster[(leader + 1) % 6].agent().addr());
    let mut browser = Browser::open(cluster.workspace(), &url).await?;
    browser.until(&says("#verdict", "✓ converged")).await?;
    shows(&mut browser, "#slots text", &["A", "B", "C"]).await?;
    shows(&mut browser, "#placement h3", &["zone-a", "zone-b", "zone-c"]).await?;
    let address = cluster[leader].redis.addr().to_string();
    eventually("a row for each node, with the leader marked", async || {
        let rows = browser.texts("#shards .shard tr").await?;
        let leading: Vec<_> = rows.iter().filter(|row| row.contains("leader")).collect();
        ensure!(rows.len() == 6 && leading.len() == 1 && leading[0].contains(&address), "{rows:?}");
        ensure!(rows.iter().all(|row| row.contains("MiB (") && row.contains("host-")), "{rows:?}");
        Ok(())
    })
    .await?;

    cluster.set_spec_with(4, 4, "max-keys-per-second: 300").await?;
    browser.until(&says("#conditions", "too-few-nodes")).await?;
    add_in_zones(&mut cluster, 2).await?;
    browser.until(&format!("{PROGRESS} > 0.1")).await?;
    let first: f64 = browser.evaluate(&format!("{PROGRESS} ?? 0.1")).await?;
    browser.until(&format!("{PROGRESS} > {first} && {}", says("#verdict", "resharding"))).await?;
    let mut backgrounds = Vec::new();
    for scheme in ["light", "dark"] {
        browser.emulate(1200, scheme).await?;
        backgrounds.push(browser.evaluate::<String>("getComputedStyle(document.body).backgroundColor").await?);
        keep(&mut browser, scheme).await?;
    }
    assert_ne!(backgrounds[0], backgrounds[1]);
    browser.emulate(390, "light").await?;
    assert!(browser.evaluate::<bool>("document.documentElement.scrollWidth <= innerWidth").await?);
    keep(&mut browser, "narrow").await?;
    browser.emulate(1200, "light").await?;

    cluster.resize(4, 4).await?;
    browser.until(&says("#verdict", "✓ converged")).await?;
    browser.until(&says("#history", "the spec asks for more primaries")).await?;
    shows(&mut browser, "#shards .shard td.primary", &["primary"; 4]).await?;
    shows(&mut browser, "#shards .shard td.replica", &["replica"; 4]).await?;
    shows(&mut browser, "#progress, #stale, #unreachable:not([hidden])", &[]).await?;
    let requests = browser.events("Network.requestWillBeSent");
    let own = |request: &str| request.starts_with(&url) || request.starts_with("data:");
    assert!(requests.len() > 3 && requests.iter().all(|event| event["request"]["url"].as_str().is_some_and(own)));
    let complaints = [browser.events("Log.entryAdded"), browser.events("Runtime.exceptionThrown")].concat();
    assert!(complaints.is_empty(), "{complaints:?}");
    browser.close().await?;
    cluster.finish()
}

#[tokio::test]
async fn the_page_shows_doctors_findings_the_shards_sizes_and_only_the_clients_load() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(2, 0).await?;
    let (mut client, slot) = (cluster.client(), lab::redis::slot_of(b"big"));
    let keys = (0..20_000).map(|number| format!("{{big}}{number}"));
    client.pipeline(&keys.map(|key| (key.clone(), redis::Cmd::set(key, vec![7_u8; 400]))).collect::<Vec<_>>()).await?;
    drop(client);
    let mut browser = Browser::open(cluster.workspace(), &format!("http://{}/", cluster[0].agent().addr())).await?;

    browser.until(&says("#findings", "One slot is the cause")).await?;
    shows(&mut browser, "#findings .card > code", &["few-primaries", "large-shard", "no-password", "unreplicated"])
        .await?;
    let bars = "[...document.querySelectorAll('#load meter')].map(bar => Math.round(bar.value / bar.max))";
    let mut bars: Vec<usize> = browser.evaluate(bars).await?;
    bars.sort_unstable();
    assert_eq!(bars, [0, 1]);
    // The leader has just weighed the keys, and goes on reading the nodes.
    shows(&mut browser, "#load td.figure", &[["0"; 6].as_slice(), &["0 B"; 4], &["0%"; 2]].concat()).await?;
    keep(&mut browser, "findings").await?;

    let ledger = cluster.ledger(Workload { slot: Some(slot), ..Workload::default() });
    browser
        .until(
            "[...document.querySelectorAll('#load td:nth-child(3)')].filter(cell => cell.innerText > 10).length == 1",
        )
        .await?;
    ledger.verify().await?;
    browser.close().await?;
    cluster.finish()
}

#[tokio::test]
async fn the_page_keeps_names_as_text_and_says_when_it_is_stale_or_slots_are_lost() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    (cluster.defaults.host, cluster.defaults.zone) = (Some(MARKUP.into()), Some(MARKUP.into()));
    cluster.resize(1, 1).await?;
    cluster.attache(&["pause", "--reason", MARKUP]).await?.success()?;
    let leader = cluster.leader().await?;
    let follower = cluster[1 - leader].agent();
    let mut browser = Browser::open(cluster.workspace(), &format!("http://{}/", follower.addr())).await?;

    browser.until(&says("#conditions", MARKUP)).await?;
    shows(&mut browser, "#placement h3, #placement h4", &[MARKUP, MARKUP]).await?;
    assert_eq!(browser.texts("img, b").await?, [""; 0]);
    keep(&mut browser, "paused").await?;

    cluster.consul.kill();
    browser.until(&format!("{} && {}", says("#stale", "Consul"), says("#verdict", "stale"))).await?;
    browser.until(&says("#conditions", "consul-unreachable")).await?;
    assert_eq!(browser.texts("#shards .shard tr").await?.len(), 2);
    cluster.consul.start().await?;
    browser.until(&says("#verdict", "paused")).await?;

    follower.pause();
    browser.until(&says("#unreachable:not([hidden])", "its agent has not answered")).await?;
    shows(&mut browser, "#verdict", &["? stale"]).await?;
    assert!(browser.texts("#updated").await?[0].starts_with("before"));
    keep_both(&mut browser, "stale").await?;
    follower.resume();
    browser.until("document.querySelector('#unreachable').hidden").await?;

    cluster.nodes().iter().for_each(|node| node.redis.kill());
    for node in 0..2 {
        cluster[node].redis.restart(Disk::Wiped).await?;
    }
    browser.until(&format!("{} && {}", says("#verdict", "outage"), says("#conditions", "attache recover"))).await?;
    shows(&mut browser, "#slots text", &["lost"]).await?;
    keep(&mut browser, "lost").await?;
    browser.close().await?;
    cluster.finish()
}

#[tokio::test]
async fn on_a_phone_the_page_stays_put_and_shows_at_once_what_its_own_node_sees() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.set_spec(3, 3).await?;
    for node in cluster.add_servers(6).await? {
        cluster[node].host = format!("ip-10-42-0-11{node}.eu-west-1.compute.internal");
    }
    cluster.start_agents_led_by(2).await?;
    let shape = cluster.converged().await?;
    let ledger = cluster.traffic(5_000, Workload::default()).await?;
    let mut browser = Browser::open(cluster.workspace(), &format!("http://{}/", cluster[0].agent().addr())).await?;
    browser.emulate(390, "light").await?;
    browser.until(&format!("{} && {}", says("#own-slots", "0-5461"), says("#load", "%"))).await?;
    let link = format!("#shards a[href='http://{}/']", cluster[1].agent().addr());
    shows(&mut browser, &link, &["ip-10-42-0-111"]).await?;
    browser.until("[...document.querySelectorAll('#shards .shard tr')].every(row => row.offsetHeight < 35)").await?;

    let (table, keys) = ("document.querySelector('#shards .scroll')", "document.querySelector('#shards .name')");
    let select = format!("{table}.scrollLeft = 90; getSelection().selectAllChildren({keys}); {table}.innerText");
    let before: String = browser.evaluate(&select).await?;
    browser.until(&format!("{table}.innerText != {before:?}")).await?;
    let kept = format!("{table}.scrollLeft == 90 && getSelection().toString().includes('ip-10-42-0-110')");
    assert!(browser.evaluate::<bool>(&kept).await?);
    browser.evaluate::<f64>(&format!("{table}.scrollLeft = 0")).await?;
    ledger.verify().await?;

    cluster.set_spec_with(2, 4, "max-keys-per-second: 200").await?;
    browser.until(&format!("{PROGRESS} > 0.05")).await?;
    cluster.attache(&["pause", "--reason", "a busy hour"]).await?.success()?;
    browser.until(&format!("{} && {}", says("#halted", "none is moving"), says("#facts", "still to move"))).await?;
    keep_both(&mut browser, "halted").await?;

    // The leader freezes. Without its pulse nobody frees the lock early, so its last word stands.
    cluster[2].agent().pause();
    cluster.consul.delete(&cluster.key("attache/pulse")).await?;
    let dead = [shape.shards[2].primary, shape.shards[2].replicas[0]];
    dead.iter().for_each(|node| cluster[*node].redis.kill());
    browser.until(&says("#conditions", "this agent's node cannot reach index")).await?;
    cluster[2].agent().resume();
    browser.until(&format!("{} && {}", says("#verdict", "outage"), says("#shards .shard", "missing"))).await?;
    assert!(browser.texts("#shards .shard tr").await?[0].contains("ip-10-42-0-112"));
    assert!(browser.evaluate::<String>("getSelection().toString()").await?.contains("ip-10-42-0-110"));
    keep_both(&mut browser, "outage").await?;
    browser.close().await?;
    cluster.finish()
}

async fn add_in_zones(cluster: &mut Cluster, count: usize) -> Result<()> {
    let added = cluster.add_servers(count).await?;
    for node in added.clone() {
        cluster[node].zone = Some(["zone-a", "zone-b", "zone-c"][node % 3].into());
    }
    cluster.start_agents(added)
}

/// Waits until the elements that match have these texts, given in sorted order.
async fn shows(browser: &mut Browser, selector: &str, expected: &[&str]) -> Result<()> {
    eventually(&format!("{selector} to show {expected:?}"), async || {
        let mut texts = browser.texts(selector).await?;
        texts.sort();
        ensure!(texts == expected, "it shows {texts:?}");
        Ok(())
    })
    .await
}

/// JavaScript for: the element shows this text.
fn says(selector: &str, text: &str) -> String {
    format!("document.querySelector({selector:?})?.innerText.includes({text:?})")
}

async fn keep_both(browser: &mut Browser, name: &str) -> Result<()> {
    for width in [1200, 390] {
        browser.emulate(width, "light").await?;
        assert!(browser.evaluate::<bool>("document.documentElement.scrollWidth <= innerWidth").await?);
        keep(browser, &format!("{name}-{width}")).await?;
    }
    Ok(())
}

async fn keep(browser: &mut Browser, name: &str) -> Result<()> {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("page-{name}.png"));
    Ok(std::fs::write(path, browser.screenshot().await?)?)
}
