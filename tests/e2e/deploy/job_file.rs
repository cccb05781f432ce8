//! The job file as Nomad reads it, in every variant, those that the lab cannot run included.

use anyhow::{Result, ensure};
use lab::nomad::{Nomad, job_file};
use lab::{Output, Workspace};
use serde_json::{Value, json};

const SECRETS: &str = r#"secrets=["redis_conf", "redis_password", "redis_ca", "redis_cert", "redis_key",
    "consul_token", "consul_ca", "consul_cert", "consul_key"]"#;

async fn nomad_job(nomad: &Nomad, command: &[&str], variables: &[&str]) -> Result<Output> {
    let words = ["job"].iter().chain(command).map(|word| word.to_string());
    // A later value wins.
    let variables =
        ["insecure=true", "ephemeral=true"].iter().chain(variables).map(|variable| format!("-var={variable}"));
    nomad.cli(&words.chain(variables).chain([job_file().display().to_string()]).collect::<Vec<_>>()).await
}

/// The job's one group, as it would be submitted.
async fn group(nomad: &Nomad, variables: &[&str]) -> Result<Value> {
    let job: Value = serde_json::from_str(&nomad_job(nomad, &["run", "-output"], variables).await?.success()?)?;
    Ok(job["Job"]["TaskGroups"][0].clone())
}

fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

#[tokio::test]
async fn every_variant_passes_nomad_job_validate() -> Result<()> {
    let workspace = Workspace::new()?;
    let nomad = Nomad::start_server(&workspace).await?;
    let runtimes: [&[&str]; 4] = [
        &["driver=raw_exec", "volume=data", "port_prefix=637", "role_services=true", "lost_after="],
        &["driver=docker", "distinct_hosts=true", "port=6379", "sticky_disk=true", "consul_identity=true"],
        &["driver=docker", "volume=data", "role_services=true"],
        &["driver=docker", "volume=data", "volume_type=csi"],
    ];
    for runtime in runtimes {
        for secrets in [&[][..], &[SECRETS], &[SECRETS, "secrets_from=vault"]] {
            for network in ["connect=false", "connect=true"] {
                let variables = [&["count=6", network], runtime, secrets].concat();
                let output = nomad_job(&nomad, &["validate"], &variables).await?;
                // Without a server, the command makes only a few checks of its own, and says so.
                let checked = output.code == Some(0) && !output.text().contains("could not be established");
                ensure!(checked, "{variables:?}: {}", output.text());
            }
        }
    }

    for (variable, reason) in [
        ("driver=podman", "raw_exec or docker"),
        (r#"secrets=["redis_pasword"]"#, "The items are"),
        (r#"secrets=["redis_ca"]"#, "needs all of"),
        ("insecure=false", "would let anyone in. Run it with `attache up`"),
        ("ephemeral=false", "would lose every key when it is stopped. Run it with `attache up`"),
        ("attache_url=https://files/attache", "needs attache_checksum"),
        ("port=60000", "at most 55535"),
        ("port_prefix=6370", "from 103 to 654"),
        ("stop_seconds=86400", "ProgressDeadline"),
    ] {
        let output = nomad_job(&nomad, &["validate"], &["count=6", variable]).await?;
        let said = output.text().split_whitespace().collect::<Vec<_>>().join(" ");
        ensure!(output.code == Some(1) && said.contains(reason), "{variable}: {said}");
    }
    workspace.finish();
    Ok(())
}

#[tokio::test]
async fn the_variants_differ_only_where_they_must_and_all_fit_the_handover() -> Result<()> {
    let workspace = Workspace::new()?;
    let nomad = Nomad::start_server(&workspace).await?;
    let plain = group(&nomad, &["count=6", SECRETS]).await?;

    let mut larger = group(&nomad, &["count=8", SECRETS]).await?;
    larger["Count"] = json!(6);
    assert_eq!(larger, plain, "more than the count depends on the count");

    let mut docker = group(&nomad, &["count=6", SECRETS, "driver=docker"]).await?;
    let script = &mut docker["Tasks"][0]["Templates"][0];
    assert_eq!(script["DestPath"], "local/start.sh");
    *script = plain["Tasks"][0]["Templates"][0].clone();
    for task in 0..2 {
        for field in ["Driver", "Config"] {
            assert_ne!(docker["Tasks"][task][field], plain["Tasks"][task][field]);
            docker["Tasks"][task][field] = plain["Tasks"][task][field].clone();
        }
    }
    assert_eq!(docker, plain, "docker and raw_exec have drifted apart");

    let vault = group(&nomad, &["count=6", SECRETS, "secrets_from=vault"]).await?;
    for (group, source) in [(&plain, r#"nomadVar "nomad/jobs/redis""#), (&vault, r#"secret "secret/data/redis""#)] {
        let templates: Vec<_> = each(&group["Tasks"]).flat_map(|task| each(&task["Templates"])).collect();
        assert!(templates.iter().all(|template| template["ChangeMode"] == "noop"));
        let reading = |template: &&&Value| template["EmbeddedTmpl"].as_str().is_some_and(|text| text.contains(source));
        assert_eq!(templates.iter().filter(reading).count(), 4 + 9, "Redis has four files and the agent nine");
    }

    let mesh = group(&nomad, &["count=6", "connect=true", "role_services=true"]).await?;
    let proxies = each(&mesh["Services"]).map(|service| &service["Connect"]["SidecarService"]["Proxy"]);
    let exposed: Vec<_> = proxies.flat_map(|proxy| each(&proxy["Expose"]["Paths"])).collect();
    let checks: Vec<_> = each(&mesh["Services"]).flat_map(|service| each(&service["Checks"])).collect();
    assert_eq!(checks.len(), 5);
    for check in checks {
        let serves = |path: &&Value| (&path["Path"], &path["ListenerPort"]) == (&check["Path"], &check["PortLabel"]);
        assert!(exposed.iter().any(serves), "{} is not exposed", check["Path"]);
        assert_eq!(check["OnUpdate"] == "ignore", check["Path"] != "/ready", "only /ready gates a deployment");
    }

    let agent = &plain["Tasks"][1];
    assert_eq!(agent["RestartPolicy"]["Mode"], "delay");
    assert_eq!(agent["Env"]["ATTACHE_STOP_TIMEOUT"], "25s");
    assert_eq!(agent["KillTimeout"], 30_000_000_000_u64, "the most that a client allows by default");
    workspace.finish();
    Ok(())
}

/// What Vault, a newer Consul and a bridge network would be asked for. The job cites the source behind each.
#[tokio::test]
async fn the_job_asks_for_what_vault_consul_and_the_bridge_need() -> Result<()> {
    let workspace = Workspace::new()?;
    let nomad = Nomad::start_server(&workspace).await?;

    let in_vault =
        ["count=6", SECRETS, "secrets_from=vault", "namespace=shop", "vault_role=cache", "vault_namespace=eu"];
    for task in each(&group(&nomad, &in_vault).await?["Tasks"]) {
        assert_eq!((&task["Vault"]["Role"], &task["Vault"]["Namespace"]), (&json!("cache"), &json!("eu")));
        assert!(task["Templates"].to_string().contains("secret/data/shop/redis"), "{}", task["Templates"]);
        assert!(each(&task["Templates"]).all(|template| template["DestPath"] != "secrets/consul_token"));
    }

    for (variables, source) in [(&[][..], "CONSUL_TOKEN"), (&[SECRETS], "nomadVar")] {
        let group = group(&nomad, &[&["count=6", "consul_identity=true"], variables].concat()).await?;
        let agent = &group["Tasks"][1];
        assert!(agent["Consul"].is_object() && group["Tasks"][0]["Consul"].is_null());
        assert_eq!(agent["Env"]["ATTACHE_CONSUL_TOKEN_FILE"], "${NOMAD_SECRETS_DIR}/attache_consul_token");
        let token = each(&agent["Templates"]).find(|template| template["DestPath"] == "secrets/attache_consul_token");
        assert!(token.is_some_and(|token| token["EmbeddedTmpl"].to_string().contains(source)), "{token:?}");
    }

    let (plain, mesh) = (group(&nomad, &["count=6"]).await?, group(&nomad, &["count=6", "connect=true"]).await?);
    let needs_hairpin = |group: &Value| group["Constraints"].to_string().contains("nomad.bridge.hairpin_mode");
    assert_eq!((needs_hairpin(&plain), needs_hairpin(&mesh)), (false, true));
    assert_eq!(plain["ReschedulePolicy"]["Delay"], 5_000_000_000_u64, "the least that Nomad allows");
    assert!(plain["Migrate"]["HealthyDeadline"].as_u64() > Some(7 * 86_400 * 1_000_000_000), "a drain would go on");
    workspace.finish();
    Ok(())
}
