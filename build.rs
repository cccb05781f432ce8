//! Has a release build for Linux laid out by `layout.ld`.

use std::env::var;

fn main() {
    println!("cargo::rerun-if-changed=layout.ld");
    let is = |name: &str, value: &str| var(name).is_ok_and(|found| found == value);
    // The default linkers read the script. One that the user has chosen, such as mold, may not.
    let flags = var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default();
    let has_own_linker = var("RUSTC_LINKER").is_ok() || flags.contains("link");
    if is("PROFILE", "release") && is("CARGO_CFG_TARGET_OS", "linux") && !has_own_linker {
        println!("cargo::rustc-link-arg-bin=attache=-T{}/layout.ld", env!("CARGO_MANIFEST_DIR"));
    }
}
