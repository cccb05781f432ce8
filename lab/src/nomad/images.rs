//! The two images that the job runs with the Docker driver.

use std::path::Path;

use anyhow::{Context, Result};

use super::agents::Nomad;
use crate::docker::{Engine, Image, docker};
use crate::servers::{Server, checkout};

/// Keeps the rules of the official images' scripts: root's rights are dropped only for the server's own name, and /data
/// is taken over only if every file in it is known.
const ENTRYPOINT: &str = r#"#!/bin/sh
if [ "$1" = USER-server ] && [ "$(id -u)" = 0 ]; then
    unknown=
    for file in *; do
        case $file in '*' | *.rdb | appendonlydir) ;; *) unknown=$file ;; esac
    done
    [ -n "$unknown" ] || chown -R USER .
    exec setpriv --reuid 999 --regid 999 --clear-groups "$@"
fi
exec "$@"
"#;

/// A stand-in for the official Redis image, with its user, its folder and its way to start.
pub(super) async fn redis(engine: &Engine) -> Result<String> {
    server(engine, "redis").await
}

/// The same for Valkey's, which also has its server under the name `redis-server`. The program is the lab's Redis.
pub async fn valkey(nomad: &Nomad) -> Result<String> {
    server(nomad.engine.as_ref().context("this Nomad has no Docker driver")?, "valkey").await
}

async fn server(engine: &Engine, user: &str) -> Result<String> {
    let (image, server) = (Image::new(engine, user)?, Server::default().path()?);
    image.add_commands(&["sh", "id", "chown", "setpriv", "sleep", "flock"]).await?;
    for name in ["redis", user] {
        image.copy(&server, Path::new(&format!("/usr/local/bin/{name}-server")))?;
    }
    image.add_libraries_of(&server).await?;
    image.write("/etc/passwd", format!("root:x:0:0::/:/bin/sh\n{user}:x:999:999::/data:/bin/sh\n"))?;
    image.write("/usr/local/bin/docker-entrypoint.sh", ENTRYPOINT.replace("USER", user))?;
    image.import(&["WORKDIR /data", r#"ENTRYPOINT ["docker-entrypoint.sh"]"#]).await
}

/// Builds the shipped Dockerfile around the binary under test, which takes the place of a compiled one. It is not
/// static, so the base holds its libraries.
pub(super) async fn attache(engine: &Engine, attache: &Path) -> Result<String> {
    let build = Image::new(engine, "build")?;
    build.add_commands(&["sh"]).await?;
    build.copy(attache, Path::new("/src/target/static/attache"))?;
    build.write("/etc/ssl/certs/ca-certificates.crt", "")?;
    let base = Image::new(engine, "base")?;
    base.add_libraries_of(attache).await?;

    let tag = format!("{}:local", engine.name("attache"));
    let (build, base) = (build.import(&[]).await?, base.import(&[]).await?);
    docker([
        "build",
        "--network=none",
        "--force-rm",
        &format!("--tag={tag}"),
        &format!("--build-arg=BUILD_IMAGE={build}"),
        &format!("--build-arg=BASE_IMAGE={base}"),
        "--build-arg=BUILD_COMMAND=test -x target/static/attache",
        &checkout().display().to_string(),
    ])
    .await?;
    Ok(tag)
}
