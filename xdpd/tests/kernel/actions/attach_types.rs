//! `program:NAME` with a program of the wrong attach type. Needs Python, and a kernel that checks
//! attach types: Linux 6.18, or a stable update of an older series.

use std::process::Command;

use xdpd_lab::Ran;

use crate::actions::programs::{FOLDER, pin};
use crate::support::testbed::Testbed;

/// Pins an XDP program that passes everything and has no attach type, which Aya cannot load.
const PIN_WITHOUT_ATTACH_TYPE: &str = r#"
import ctypes, struct, sys
number, flags, path = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3].encode()
def bpf(command, attributes):
    result = ctypes.CDLL(None).syscall(number, command, attributes, len(attributes))
    assert result >= 0, command
    return result
code = bytes([0xB7, 0, 0, 0, 2, 0, 0, 0, 0x95, 0, 0, 0, 0, 0, 0, 0])
buffers = [ctypes.create_string_buffer(text) for text in (code, b"GPL", path)]
code, licence, path = map(ctypes.addressof, buffers)
PROG_LOAD, OBJ_PIN, TYPE_XDP = 5, 6, 6
program = bpf(PROG_LOAD, struct.pack("IIQQIIQII", TYPE_XDP, 2, code, licence, 0, 0, 0, 0, flags))
bpf(OBJ_PIN, struct.pack("QII", path, program, 0))
"#;

fn pin_without_attach_type(name: &str, flags: u32) {
    let arguments = [libc::SYS_bpf.to_string(), flags.to_string(), format!("{FOLDER}/{name}")];
    Ran::of(Command::new("python3").args(["-c", PIN_WITHOUT_ATTACH_TYPE]).args(arguments)).ok();
}

#[needs(host_tools, linux_6_18)]
#[test]
fn the_refusal_names_the_attach_type_and_asks_for_frags_only_if_they_are_missing() {
    let bed = Testbed::confined(1, "[interfaces.eth0]");
    pin("for_cpumap", "cpumap");
    pin("for_devmap", "devmap");
    pin_without_attach_type("unset", aya_obj::generated::BPF_F_XDP_HAS_FRAGS);
    pin_without_attach_type("both", 0);
    for (name, cause, lacks_frags) in [
        ("cpumap", "its attach type is BPF_XDP_CPUMAP", false),
        ("devmap", "its attach type is BPF_XDP_DEVMAP", false),
        ("unset", "its attach type is 0", false),
        ("both", "its attach type is 0", true),
    ] {
        let refusal = bed.try_ctl(&format!("rule add r --action program:{name}")).ends(1, &[cause]);
        assert_eq!(refusal.stderr.contains("xdp.frags"), lacks_frags, "{refusal:?}");
    }
}
