//! Adapts a test to its environment: whether the CPU is emulated, and whether public test data is
//! available.

use std::env;
use std::path::PathBuf;

/// The first value on a real CPU, and the second in an emulated guest, which is far slower.
pub fn scaled<T>(native: T, emulated: T) -> T {
    if env::var_os("XDPD_EMULATED").is_some() { emulated } else { native }
}

/// A path under `XDPD_TEST_DATA`. Without that variable, the caller makes its own data.
pub fn test_data(name: &str) -> Option<PathBuf> {
    let path = env::var_os("XDPD_TEST_DATA").map(|dir| PathBuf::from(dir).join(name));
    if path.is_none() {
        println!("XDPD_TEST_DATA is not set, so generated data stands in for {name}");
    }
    path
}
