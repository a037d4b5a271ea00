//! Refuses to embed an eBPF object that was not built from the present source.

#[path = "../../xdp-ebpf/source_hash.rs"]
mod source_hash;

use std::path::Path;

use source_hash::{OBJECT, SOURCES, STAMP, stamp};

fn main() {
    let folder = Path::new("../../xdp-ebpf");
    for path in SOURCES.iter().chain(&[OBJECT, STAMP]) {
        println!("cargo::rerun-if-changed={}", folder.join(path).display());
    }
    let committed = std::fs::read_to_string(folder.join(STAMP));
    if !matches!((stamp(folder), committed), (Ok(now), Ok(then)) if now == then) {
        println!(
            "cargo::error=xdp-ebpf/{OBJECT} does not match its source; \
             refresh it with `cargo xtask build-ebpf`"
        );
    }
}
