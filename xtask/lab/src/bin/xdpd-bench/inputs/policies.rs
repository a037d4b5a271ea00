//! Pieces of config that several experiments use.

pub const DROP_UDP9: &str =
    "[[rules]]\nname = 'discard'\nproto = 'udp'\ndport = 9\naction = 'drop'\n";
pub const TO_CPUS: &str = "default = 'cpu:both'\n[pools.both]\ncpus = '0-1'\n";
pub const TO_DEVICES: &str =
    "default = 'forward:out'\n[forwards.out]\ndevices = ['eth1', 'eth2']\n";
pub const ADMIT_ESTABLISHED: &str =
    "[[rules]]\nname = 'replies'\nstate = 'established'\naction = 'pass'\n";
pub const SYN_COOKIES: &str =
    "[[rules]]\nname = 'web'\nproto = 'tcp'\ndport = 80\nsyncookies = true\naction = 'pass'";
