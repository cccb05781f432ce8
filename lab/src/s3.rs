//! A real S3 server, with one bucket.

use std::time::SystemTime;

use anyhow::{Result, ensure};
use ring::{digest, hmac};

use crate::addr::Addr;
use crate::agent::Flags;
use crate::password::password;
use crate::pki::http_client;
use crate::process::Process;
use crate::servers::Tool;
use crate::wait::eventually;
use crate::workspace::Workspace;
use crate::{ports, process};

/// MinIO, on loopback.
pub struct S3 {
    pub process: Process,
    pub addr: Addr,
    region: String,
    secret: String,
}

impl S3 {
    pub const BUCKET: &str = "backups";
    const USER: &str = "attache";

    /// Starts the server, and waits until it answers.
    pub async fn start(workspace: &Workspace) -> Result<Self> {
        Self::start_in(workspace, "us-east-1").await
    }

    /// The same, for a server that refuses requests which are signed for another region.
    pub async fn start_in(workspace: &Workspace, region: &str) -> Result<Self> {
        let (addr, secret) = (Addr::loopback(ports::one()?), password()?);
        workspace.folder(&format!("minio/{}", Self::BUCKET))?;
        let mut command = process::command(Tool::Minio.path()?);
        command.args(["server", "--quiet", "--address", &addr.to_string()]).arg(workspace.path().join("minio"));
        command.env("MINIO_ROOT_USER", Self::USER).env("MINIO_ROOT_PASSWORD", &secret).env("HOME", workspace.path());
        command.env("MINIO_SITE_REGION", region);
        command.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off"), ("MINIO_CALLHOME_ENABLE", "off")]);
        let (process, http) = (Process::spawn(workspace, "minio", command)?, http_client(None)?);
        eventually("the S3 server to answer", async || {
            process.ensure_alive()?;
            ensure!(http.get(format!("http://{addr}/minio/health/cluster")).send().await?.status().is_success());
            Ok(())
        })
        .await?;
        Ok(Self { process, addr, region: region.to_owned(), secret })
    }

    /// Makes a bucket in which no version of any object can be deleted for a day.
    pub async fn make_locked_bucket(&self, name: &str) -> Result<()> {
        self.send(name, "", &[("x-amz-bucket-object-lock-enabled", "true")], Vec::new()).await?;
        let rule = "<ObjectLockConfiguration><ObjectLockEnabled>Enabled</ObjectLockEnabled><Rule><DefaultRetention>\
                    <Mode>COMPLIANCE</Mode><Days>1</Days></DefaultRetention></Rule></ObjectLockConfiguration>";
        self.send(name, "object-lock=", &[], rule.into()).await
    }

    /// Writes an object. Its path starts with the bucket, and is escaped as in a URL.
    pub async fn put(&self, path: &str, bytes: Vec<u8>) -> Result<()> {
        self.send(path, "", &[], bytes).await
    }

    /// Sends a signed `PUT`. The further `headers` are in order, and sort between `host` and the usual ones.
    async fn send(&self, path: &str, query: &str, headers: &[(&str, &str)], body: Vec<u8>) -> Result<()> {
        let sum = |bytes: &[u8]| hex::encode(digest::digest(&digest::SHA256, bytes));
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(['-', ':'], "");
        let (host, payload) = (self.addr.to_string(), sum(&body));
        let headers =
            [&[("host", &*host)], headers, &[("x-amz-content-sha256", &*payload), ("x-amz-date", &*time)]].concat();
        let names = headers.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(";");
        let lines: String = headers.iter().map(|(name, value)| format!("{name}:{value}\n")).collect();
        let request = sum(format!("PUT\n/{path}\n{query}\n{lines}\n{names}\n{payload}").as_bytes());
        let scope = format!("{}/{}/s3/aws4_request", &time[..8], self.region);
        let text = format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{request}");
        let signature =
            scope.split('/').chain([&*text]).fold(format!("AWS4{}", self.secret).into_bytes(), |key, word| {
                hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), word.as_bytes()).as_ref().to_vec()
            });
        let (user, signature) = (Self::USER, hex::encode(signature));
        let login = format!("AWS4-HMAC-SHA256 Credential={user}/{scope}, SignedHeaders={names}, Signature={signature}");
        let request = http_client(None)?.put(format!("http://{host}/{path}?{query}")).header("authorization", login);
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let response = request.header("content-length", body.len()).body(body).send().await?;
        ensure!(response.status().is_success(), "S3 refuses {path}: {}", response.text().await?);
        Ok(())
    }

    /// The variables by which a command finds it. With keys given, no metadata service is asked.
    pub fn variables(&self) -> [(&'static str, String); 3] {
        [
            ("AWS_ENDPOINT_URL", format!("http://{}", self.addr)),
            ("AWS_ACCESS_KEY_ID", Self::USER.to_owned()),
            ("AWS_SECRET_ACCESS_KEY", self.secret.clone()),
        ]
    }

    /// Adds those to `flags`.
    pub fn configure(&self, flags: &mut Flags) {
        self.variables().iter().for_each(|(name, value)| _ = flags.env(name, value));
    }
}
