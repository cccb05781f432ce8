//! Connections to servers, with or without TLS and a login.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, FromRedisValue, RedisConnectionInfo};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::addr::Addr;
use crate::pki::Identity;

/// An ACL user.
#[derive(Clone, Debug)]
pub struct Login {
    pub user: String,
    pub password: String,
}

/// What it takes to connect. The default is plain TCP with no login.
#[derive(Clone, Debug, Default)]
pub struct Access {
    pub tls: Option<Identity>,
    pub login: Option<Login>,
}

impl Access {
    /// Fails unless the server presents this certificate, which is in PEM, to `openssl`.
    pub async fn ensure_presented(&self, addr: &Addr, certificate: &str) -> Result<()> {
        let identity = self.tls.as_ref().context("the lab has no certificate to show")?;
        let mut openssl = crate::process::command("openssl");
        openssl.args(["s_client", "-connect", &addr.to_string()]);
        openssl.arg("-cert").arg(&identity.cert_file).arg("-key").arg(&identity.key_file);
        let said = crate::process::run(openssl).await?.stdout;
        let is_there = certificate.lines().count() > 2 && certificate.lines().all(|line| said.contains(line));
        anyhow::ensure!(is_there, "{addr} presents another certificate: {said}");
        Ok(())
    }

    /// Opens a connection on which replies never time out.
    pub async fn connect(&self, addr: &Addr) -> Result<MultiplexedConnection> {
        let stream = TcpStream::connect((addr.host.as_str(), addr.port)).await;
        let stream = stream.with_context(|| format!("connecting to {addr}"))?;
        stream.set_nodelay(true)?;
        let Some(identity) = &self.tls else { return self.greet(stream).await };
        let connector = TlsConnector::from(Arc::new(identity.client_config()?));
        self.greet(connector.connect(addr.host.clone().try_into()?, stream).await?).await
    }

    /// Sends one command, on a connection of its own.
    pub async fn call<T: FromRedisValue>(&self, addr: &Addr, words: &[&str]) -> Result<T> {
        let call =
            async { anyhow::Ok(redis::Cmd::new().arg(words).query_async(&mut self.connect(addr).await?).await?) };
        let reply = tokio::time::timeout(Duration::from_secs(20), call).await.unwrap_or_else(|late| Err(late.into()));
        reply.with_context(|| format!("{} on {addr}", words[..words.len().min(5)].join(" ")))
    }

    async fn greet(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> Result<MultiplexedConnection> {
        let mut info = RedisConnectionInfo::default().set_skip_set_lib_name();
        if let Some(login) = &self.login {
            info = info.set_username(&login.user).set_password(&login.password);
        }
        let config = AsyncConnectionConfig::new().set_response_timeout(None);
        let (connection, driver) = MultiplexedConnection::new_with_config(&info, stream, config).await?;
        tokio::spawn(driver);
        Ok(connection)
    }
}
