//! The network stack's own counters.

use std::fs;

/// Reads a counter of the calling thread's network namespace. `name` is as in `nstat`, for example
/// `IpInReceives`.
pub fn kernel_counter(name: &str) -> u64 {
    let read = |file| fs::read_to_string(format!("/proc/thread-self/net/{file}")).unwrap();
    let text = read("snmp") + &read("netstat");
    let lines: Vec<&str> = text.lines().collect();
    let value = lines.as_chunks().0.iter().find_map(|[keys, values]| {
        let wanted = name.strip_prefix(keys.split_once(':')?.0)?;
        keys.split(' ').zip(values.split(' ')).find(|(key, _)| *key == wanted)?.1.parse().ok()
    });
    value.unwrap_or_else(|| panic!("the kernel has no counter {name}"))
}
