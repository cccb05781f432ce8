//! Headless Chromium with one tab, driven over the DevTools protocol on a pair of pipes.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout};

use crate::process;
use crate::servers::Tool;
use crate::wait::{PATIENCE, eventually};
use crate::workspace::Workspace;

const FLAGS: [&str; 10] = [
    "--headless",
    "--remote-debugging-pipe",
    "--hide-scrollbars",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];

/// A browser that reaches nothing but loopback. Dropping it kills it.
pub struct Browser {
    child: Child,
    commands: ChildStdin,
    messages: BufReader<ChildStdout>,
    last_id: u64,
    session: Option<Value>,
    /// Every event so far, such as `Network.requestWillBeSent` and `Log.entryAdded`.
    events: Vec<Value>,
}

impl Browser {
    /// Starts the browser, and loads a page.
    pub async fn open(workspace: &Workspace, url: &str) -> Result<Self> {
        let (profile, log) = (workspace.folder("chromium")?, workspace.path().join("chromium.log"));
        let mut command = process::command("sh");
        // Chromium wants its pipes as descriptors 3 and 4.
        command.args(["-c", r#"exec "$0" "$@" 3<&0 4>&1 0</dev/null 1>&2"#]).arg(Tool::Chromium.path()?).args(FLAGS);
        command.arg(format!("--user-data-dir={}", profile.display())).env("HOME", &profile).env("TMPDIR", &profile);
        command.args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(std::fs::File::create(log)?);
        let mut child = tokio::process::Command::from(command).kill_on_drop(true).spawn()?;
        let (commands, messages) = child.stdin.take().zip(child.stdout.take()).context("Chromium has no pipes")?;
        let messages = BufReader::new(messages);
        let mut browser = Self { child, commands, messages, last_id: 0, session: None, events: Vec::new() };

        let tab = browser.call("Target.createTarget", json!({ "url": "about:blank" })).await?;
        let attach = json!({ "targetId": tab["targetId"], "flatten": true });
        browser.session = Some(browser.call("Target.attachToTarget", attach).await?["sessionId"].take());
        for domain in ["Network", "Log", "Runtime"] {
            browser.call(&format!("{domain}.enable"), json!({})).await?;
        }
        browser.call("Page.navigate", json!({ "url": url })).await?;
        browser.until("location.protocol == 'http:' && document.readyState == 'complete'").await?;
        Ok(browser)
    }

    /// Sets the window's width, and its colour scheme: `light` or `dark`.
    pub async fn emulate(&mut self, width: u32, scheme: &str) -> Result<()> {
        let metrics = json!({ "width": width, "height": 600, "deviceScaleFactor": 1, "mobile": false });
        self.call("Emulation.setDeviceMetricsOverride", metrics).await?;
        let media = json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] });
        self.call("Emulation.setEmulatedMedia", media).await.map(drop)
    }

    /// The value of a JavaScript expression.
    pub async fn evaluate<T: DeserializeOwned>(&mut self, expression: &str) -> Result<T> {
        let mut reply =
            self.call("Runtime.evaluate", json!({ "expression": expression, "returnByValue": true })).await?;
        ensure!(reply["exceptionDetails"].is_null(), "{expression} threw {}", reply["result"]["description"]);
        Ok(serde_json::from_value(reply["result"]["value"].take())?)
    }

    /// The text of every element that matches a CSS selector.
    pub async fn texts(&mut self, selector: &str) -> Result<Vec<String>> {
        let all = format!("[...document.querySelectorAll({})]", json!(selector));
        self.evaluate(&format!("{all}.map(element => element.innerText ?? element.textContent)")).await
    }

    /// Waits until a JavaScript expression is true.
    pub async fn until(&mut self, expression: &str) -> Result<()> {
        eventually(expression, async || {
            let holds: bool = self.evaluate(&format!("Boolean({expression})")).await?;
            ensure!(holds, "the page shows {:?}", self.texts("body").await?);
            Ok(())
        })
        .await
    }

    /// The whole page, as a PNG.
    pub async fn screenshot(&mut self) -> Result<Vec<u8>> {
        let shot = self.call("Page.captureScreenshot", json!({ "captureBeyondViewport": true })).await?;
        Ok(BASE64_STANDARD.decode(shot["data"].as_str().context("there is no picture")?)?)
    }

    /// The parameters of every event of this kind so far.
    pub fn events(&self, method: &str) -> Vec<&Value> {
        self.events.iter().filter(|event| event["method"] == method).map(|event| &event["params"]).collect()
    }

    /// Ends the browser in good order, so that nothing still writes to its profile.
    pub async fn close(mut self) -> Result<()> {
        self.session = None;
        // It may exit before it answers.
        let _ = self.call("Browser.close", json!({})).await;
        tokio::time::timeout(PATIENCE, self.child.wait()).await.context("waiting for Chromium to exit")??;
        Ok(())
    }

    async fn call(&mut self, method: &str, params: Value) -> Result<Value> {
        self.last_id += 1;
        let mut command = json!({ "id": self.last_id, "method": method, "params": params });
        if let Some(session) = &self.session {
            command["sessionId"] = session.clone();
        }
        self.commands.write_all(format!("{command}\0").as_bytes()).await?;
        loop {
            let mut bytes = Vec::new();
            let read = tokio::time::timeout(PATIENCE, self.messages.read_until(0, &mut bytes)).await;
            read.with_context(|| format!("waiting for Chromium to answer {method}"))??;
            let mut message: Value = serde_json::from_slice(bytes.strip_suffix(&[0]).context("Chromium has ended")?)?;
            if message["id"] == self.last_id {
                ensure!(message["error"].is_null(), "{method} failed: {}", message["error"]);
                return Ok(message["result"].take());
            }
            self.events.push(message);
        }
    }
}
