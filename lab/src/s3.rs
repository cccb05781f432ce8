//! A real S3 server, with one bucket.

use anyhow::{Result, ensure};

use crate::pki::http_client;
use crate::{Addr, Flags, Process, Tool, Workspace, eventually, ports, process};

/// MinIO, on loopback.
pub struct S3 {
    pub process: Process,
    pub addr: Addr,
    secret: String,
}

impl S3 {
    pub const BUCKET: &str = "backups";
    const USER: &str = "attache";

    /// Starts the server, and waits until it answers.
    pub async fn start(workspace: &Workspace) -> Result<Self> {
        let (addr, secret) = (Addr::loopback(ports::one()?), crate::secure::password()?);
        workspace.folder(&format!("minio/{}", Self::BUCKET))?;
        let mut command = process::command(Tool::Minio.path()?);
        command.args(["server", "--quiet", "--address", &addr.to_string()]).arg(workspace.path().join("minio"));
        command.env("MINIO_ROOT_USER", Self::USER).env("MINIO_ROOT_PASSWORD", &secret).env("HOME", workspace.path());
        command.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off"), ("MINIO_CALLHOME_ENABLE", "off")]);
        let (process, http) = (Process::spawn(workspace, "minio", command)?, http_client(None)?);
        eventually("the S3 server to answer", async || {
            process.ensure_alive()?;
            ensure!(http.get(format!("http://{addr}/minio/health/cluster")).send().await?.status().is_success());
            Ok(())
        })
        .await?;
        Ok(Self { process, addr, secret })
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
