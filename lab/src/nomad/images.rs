//! The two images that the job runs with the Docker driver.

use std::path::Path;

use anyhow::Result;

use crate::Server;
use crate::docker::{Engine, Image, docker};
use crate::servers::checkout;

/// Keeps the rule of the official image's script: /data is taken over only if every file in it is known.
const ENTRYPOINT: &str = r#"#!/bin/sh
if [ "$1" = redis-server ] && [ "$(id -u)" = 0 ]; then
    unknown=
    for file in *; do
        case $file in '*' | *.rdb | appendonlydir) ;; *) unknown=$file ;; esac
    done
    [ -n "$unknown" ] || chown -R redis .
    exec setpriv --reuid 999 --regid 999 --clear-groups "$@"
fi
exec "$@"
"#;

/// A stand-in for the official Redis image, with its user, its folder and its way to start.
pub(super) async fn redis(engine: &Engine) -> Result<String> {
    let (image, server) = (Image::new(engine, "redis")?, Server::default().path()?);
    image.add_commands(&["sh", "id", "chown", "setpriv"]).await?;
    image.copy(&server, Path::new("/usr/local/bin/redis-server"))?;
    image.add_libraries_of(&server).await?;
    image.write("/etc/passwd", "root:x:0:0::/:/bin/sh\nredis:x:999:999::/data:/bin/sh\n")?;
    image.write("/usr/local/bin/docker-entrypoint.sh", ENTRYPOINT)?;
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
