//! `attache users`: lists and edits the users in the job's secret, and waits until every node has the edit.

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use clap::builder::FalseyValueParser;
use serde::Serialize;

use super::Usage;
use super::connect::Target;
use super::exit::with_remedy;
use super::output::{self, Format, Text};
use super::waiting::{ChangeLimit, Waiting};
use crate::credentials::users::{DEFAULT_USER, UserLine, UserRules, typed_rules};
use crate::deploy::users::{self, CONFIG_USER};
use crate::deploy::{SecretStore, Site, spread};
use crate::nomad::Items;

const LONGEST_NAME: usize = 64;

/// List, add or remove Redis users, or replace a password, on every node and with no restart.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  attache users --cluster cache list
  attache users --cluster cache add reports '~report:* +@read'
  attache users --cluster cache rotate app
  attache users --cluster cache rotate app --finish
  attache users --cluster cache remove reports

`attache credentials --user NAME` prints a user's newest password. A command that was interrupted can be run again.")]
pub struct Args {
    action: Action,
    /// The user
    name: Option<String>,
    /// For add, the user's ACL rules, in quotes and with no password [default: those of app]
    #[arg(allow_hyphen_values = true)]
    rules: Option<String>,
    /// The rest of rules that were typed without quotes
    #[arg(hide = true)]
    more_rules: Vec<String>,
    #[command(flatten)]
    target: Target,
    /// End a rotation, so that only the user's new password works
    #[arg(long, env = "ATTACHE_FINISH", value_parser = FalseyValueParser::new())]
    finish: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    limit: ChangeLimit,
}

#[derive(Clone, Copy, ValueEnum)]
enum Action {
    List,
    Add,
    Remove,
    Rotate,
}

enum Request<'a> {
    List,
    Add(&'a str, Option<UserRules>),
    Remove(&'a str),
    Rotate(&'a str),
    Finish(&'a str),
}

fn request(args: &Args) -> Result<Request<'_>, Usage> {
    let usage = |text: &str| Usage(text.to_owned());
    let rules: Vec<_> = args.rules.iter().chain(&args.more_rules).cloned().collect();
    Ok(match (args.action, args.name.as_deref(), &rules[..]) {
        (Action::Rotate, Some(name), []) => {
            if args.finish {
                Request::Finish(name)
            } else {
                Request::Rotate(name)
            }
        }
        _ if args.finish => return Err(usage("--finish goes with rotate NAME")),
        (Action::List, None, []) => Request::List,
        (Action::Add | Action::Remove, Some(DEFAULT_USER), _) => {
            return Err(usage(
                "the user default decides whether clients must log in; `attache up --var insecure=false` turns it off",
            ));
        }
        (Action::Remove, Some(name), []) => Request::Remove(name),
        (Action::Add, Some(name), rules) => {
            let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_.:@".contains(letter);
            if !(1..=LONGEST_NAME).contains(&name.len()) || !name.chars().all(is_plain) {
                return Err(Usage(format!(
                    "a user's name is up to {LONGEST_NAME} letters, digits and any of - _ . : @"
                )));
            }
            let rules =
                typed_rules(&rules.join(" ")).ok_or_else(|| usage("the rules have a quote that is not closed"))?;
            if rules.rights() != rules {
                return Err(usage(
                    "give no password in the rules, where other programs can see it; a random one is made",
                ));
            }
            Request::Add(name, Some(rules).filter(|rules| !rules.0.is_empty()))
        }
        _ => return Err(usage("give list, add NAME [RULES], remove NAME or rotate NAME")),
    })
}

pub async fn run(args: Args) -> Result<()> {
    let request = request(&args)?;
    let site = Site::read(args.target.store()?, None).await.map_err(with_remedy)?;
    site.ensure_known()?;
    ensure!(
        site.variables.has_secret("redis_conf"),
        "{} has no users. Run `attache up --var 'secrets=[\"redis_conf\"]'`, which adds them and leaves it open",
        site.store.cluster
    );
    let secret = SecretStore::of_cluster(&site, &site.variables)?;
    let then = "The secret keeps the edit, and this command can be run again";
    let work =
        async |waiting: &mut Waiting| Editor { site: &site, secret, waiting }.carry_out(request, &args.format).await;
    Waiting::within(args.limit.timeout, then, work).await.map_err(with_remedy)
}

struct Editor<'a> {
    site: &'a Site,
    secret: SecretStore<'a>,
    waiting: &'a mut Waiting,
}

impl Editor<'_> {
    async fn carry_out(&mut self, request: Request<'_>, format: &Format) -> Result<()> {
        let file = users::file_in(&self.secret.read().await?).with_context(|| format!("in {}", self.secret.path))?;
        let cluster = &self.site.store.cluster;
        let prints = |name| format!("`attache credentials --cluster {cluster} --user {name}` prints");
        let place = if self.site.is_running() { "on every node" } else { "in the secret, since the job is stopped" };
        match request {
            Request::List => list(file.users.iter(), format),
            Request::Add(CONFIG_USER, None) if spread::ensure_users_can_change(&self.site.contents).is_err() => {
                self.secret.edit(|items| users::add(items, CONFIG_USER, None)).await?;
                output::say(format!(
                    "The secret has the user {CONFIG_USER}. The nodes get it when they restart, as by `attache up --cluster \
                     {cluster} --var revision=live`."
                ))
            }
            Request::Add(_, Some(_)) if !self.site.is_running() => {
                bail!(
                    "{cluster} is stopped, so no node can try these rules, and wrong ones would keep every node from starting. Run `attache up` first"
                )
            }
            Request::Add(name, rules) => {
                self.edit(|items| users::add(items, name, rules.as_ref())).await?;
                output::say(format!("The user {name} is {place}. {} its password.", prints(name)))
            }
            Request::Remove(name) => {
                self.edit(|items| users::remove(items, name)).await?;
                output::say(format!("The user {name} is removed {place}."))
            }
            Request::Rotate(name) if !users::is_own(&file, name) => {
                self.edit(|items| users::add_password(items, name)).await?;
                output::say(format!("Both passwords of {name} work {place}. {} the new one.", prints(name)))?;
                output::say(format!(
                    "When its clients have that, run `attache users --cluster {cluster} rotate {name} --finish`."
                ))
            }
            Request::Rotate(name) | Request::Finish(name) => {
                let has_two = file.rules(name).is_some_and(|rules| rules.passwords().len() > 1);
                // This also waits for a first half that was interrupted.
                let adds = matches!(request, Request::Rotate(_)) || has_two;
                self.edit(|items| if adds { users::add_password(items, name) } else { Ok(()) }).await?;
                self.finish(name).await?;
                output::say(format!("Only the newest password of {name} works {place}."))
            }
        }
    }

    async fn finish(&mut self, name: &str) -> Result<()> {
        if let Some(backup) = SecretStore::of_backup(self.site) {
            let file = users::file_in(&self.secret.read().await?)?;
            backup.edit(|items| users::use_newest(items, &file, name)).await?;
        }
        self.edit(|items| users::use_newest(items, &users::file_in(items)?, name)).await?;
        self.edit(|items| users::drop_older(items, name)).await
    }

    /// Returns when every node has the edit.
    async fn edit(&mut self, change: impl Fn(&mut Items) -> Result<()>) -> Result<()> {
        if !self.site.is_running() {
            return self.secret.edit(change).await.map(drop);
        }
        if let Err(error) = spread::ensure_users_can_change(&self.site.contents) {
            bail!("{} is left as it is: {error}", self.secret.path);
        }
        let edit = self.secret.edit(change).await?;
        self.waiting.until_spread(&self.site.store, &self.secret, &edit).await
    }
}

#[derive(Serialize)]
struct Listed<'a> {
    name: &'a str,
    /// Two while a rotation waits for `--finish`.
    passwords: usize,
    rules: String,
}

fn list<'a>(users: impl Iterator<Item = (&'a String, &'a UserLine)>, format: &Format) -> Result<()> {
    let listed = |(name, line): (&'a String, &UserLine)| {
        let open = if line.rules.is_open() { " nopass" } else { "" };
        Listed { name, passwords: line.rules.passwords().len(), rules: line.rules.shown() + open }
    };
    let users: Vec<_> = users.map(listed).collect();
    format.print(&serde_json::json!({ "users": users }), || {
        let mut text = Text::default();
        let row = |user: &Listed| [user.name.to_owned(), user.passwords.to_string(), user.rules.clone()];
        text.table(["USER", ">PASSWORDS", "RULES"], users.iter().map(row));
        text
    })
}
