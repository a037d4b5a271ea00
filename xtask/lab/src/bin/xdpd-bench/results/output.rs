//! Writes the report to files, and into the docs.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};

use xdpd_lab::run;

use super::report::{Report, row};

const END: &str = "<!-- /bench -->";

pub fn describe_machine(report: &mut Report) {
    let read = |path: &str| fs::read_to_string(path).unwrap_or("unknown".into()).trim().to_owned();
    let cpu = run("env LC_ALL=C lscpu");
    let field = |name| cpu.lines().find_map(|line| line.trim().strip_prefix(name)).map(str::trim);
    let cpu = ["Model name:", "CPU(s):", "Thread(s) per core:", "L2 cache:", "L3 cache:"];
    let [model, count, threads, l2, l3] = cpu.map(|name| field(name).unwrap_or("unknown"));
    let peers = xdpd_lab::try_run("dpkg-query -W xdp-tools nftables ipset iptables").stdout;
    let data = match std::env::var_os("XDPD_TEST_DATA") {
        Some(_) => "public lists and ClassBench rules, and generated prefixes",
        None => "all generated, the rules included",
    };
    for row in [
        row!["CPU", format!("{model}; {count} CPUs, {threads} to a core; L2 {l2}; L3 {l3}")],
        row!["Hypervisor", field("Hypervisor vendor:").unwrap_or("none")],
        row!["Linux", read("/proc/sys/kernel/osrelease")],
        row!["Spectre v2", read("/sys/devices/system/cpu/vulnerabilities/spectre_v2")],
        row!["Peers", peers.trim().replace('\t', " ").replace('\n', ", ")],
        row!["Data", data],
        row!["Load average at the start", read("/proc/loadavg").split(' ').next().unwrap()],
    ] {
        report.add("machine", &["Machine", ""], row);
    }
}

/// Gives a file to the owner of its folder. The benchmarks run as root, which would otherwise own
/// it.
fn chown_like_folder(path: &Path) {
    let folder = fs::metadata(path.parent().unwrap()).unwrap();
    chown(path, Some(folder.uid()), Some(folder.gid())).unwrap();
}

fn write(path: &Path, contents: &str) {
    fs::write(path, contents).unwrap_or_else(|cause| panic!("{}: {cause}", path.display()));
    chown_like_folder(path);
}

fn write_plots(report: &Report, folder: &Path) {
    for plot in &report.plots {
        write(&folder.join(format!("cost-against-{}.svg", plot.name)), &plot.svg());
    }
}

pub fn markdown(report: &Report) -> String {
    report
        .tables
        .iter()
        .map(|table| format!("## {}\n\n{}\n", table.name, table.markdown()))
        .collect()
}

/// Writes the results to the folder `bench` in cargo's target folder, and returns its path.
pub fn save(report: &Report) -> PathBuf {
    let folder = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("bench");
    fs::create_dir_all(&folder).unwrap();
    chown_like_folder(&folder);
    write(&folder.join("results.md"), &markdown(report));
    write(&folder.join("results.json"), &serde_json::to_string_pretty(report).unwrap());
    write_plots(report, &folder);
    folder
}

pub fn publish(report: &Report) {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs");
    write_plots(report, &docs);
    let page = docs.join("performance.md");
    write(&page, &fill(&fs::read_to_string(&page).unwrap(), report));
}

/// Replaces the table after each `<!-- bench NAME -->`. No figure of an earlier run stays.
fn fill(page: &str, report: &Report) -> String {
    let mut parts = page.split("<!-- bench ");
    let mut filled = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (name, _) = part.split_once(" -->").expect("a marker is not closed");
        let (_, rest) = part.split_once(END).expect("a table has no end marker");
        let table = report.tables.iter().find(|table| table.name == name);
        let table = table.map_or("Not measured.\n".into(), |table| table.markdown());
        filled += &format!("<!-- bench {name} -->\n\n{table}\n{END}{rest}");
    }
    filled
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn publishing_replaces_every_table_and_nothing_else() {
        let mut report = Report::default();
        report.add("a", &["Work"], row!["new"]);
        let page = format!("x\n<!-- bench a -->\nold\n{END}\ny\n<!-- bench b -->old{END}z");
        let filled = fill(&page, &report);
        assert!(filled.starts_with("x\n<!-- bench a -->\n\n| Work |\n| ---- |\n| new  |\n"));
        assert!(filled.ends_with(&format!("\ny\n<!-- bench b -->\n\nNot measured.\n\n{END}z")));
        assert_eq!(fill(&filled, &report), filled);
    }
}
