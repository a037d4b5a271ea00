//! Chooses what to do: serve, or one of the jobs that end by themselves.

use std::io::{IsTerminal, Write, stderr, stdout};
use std::path::Path;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use clap_complete::Shell;
use tracing::Level;

use crate::api::tls::Trust;
use crate::cli::{Cli, LogFormat};
use crate::config::{self, Source};
use crate::engine::Nics;
use crate::error::{Context, Kind, Result, one_line};
use crate::host::{Prober, capabilities, nic};
use crate::policy::{Policy, Set};
use crate::store::{self, Store};
use crate::{dataplane, serve};

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let log = tracing_subscriber::fmt()
        .with_writer(stderr)
        .with_target(false)
        .with_max_level(Level::INFO);
    let log = log
        .log_internal_errors(false)
        .with_ansi(stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none());
    match cli.log_format {
        LogFormat::Json => log.json().flatten_event(true).init(),
        // The journal stamps each line itself.
        LogFormat::Text if std::env::var_os("JOURNAL_STREAM").is_some() => {
            log.without_time().init()
        }
        LogFormat::Text => log.init(),
    }
    let outcome = match &cli.generate_docs {
        Some(dir) => generate_docs(dir),
        None if cli.check => check(&Source::new(&cli.config, cli.base_dir.as_deref())),
        None if cli.cleanup => clean_up(&cli),
        None => serve::serve(&cli),
    };
    let Err(cause) = outcome else { return ExitCode::SUCCESS };
    match cli.log_format {
        LogFormat::Json => tracing::error!("{cause}"),
        LogFormat::Text => drop(writeln!(stderr(), "xdpd: {}", one_line(&cause.message))),
    }
    ExitCode::FAILURE
}

fn say(line: &str) {
    let _ = writeln!(stdout(), "{}", one_line(line));
}

fn check(source: &Source) -> Result<()> {
    let config = source.load()?;
    let (file, sets) = (&config.layers.file, &config.layers.sets);
    let mut warnings = config.warnings.clone();
    warnings.extend(absences(&file.policy));
    if let Some(api) = &file.api {
        // The key is rightly out of reach for someone who only checks the file.
        match (Trust::load(api), std::fs::File::open(&api.key)) {
            (Err(cause), Err(denied)) if denied.kind() == std::io::ErrorKind::PermissionDenied => {
                warnings.push(format!("not checked: {cause}"));
            }
            (loaded, _) => drop(loaded.map_err(|cause| config::locate(file, cause))?),
        }
    }
    warnings.iter().for_each(|it| drop(writeln!(stderr(), "warning: {}", one_line(it))));
    say(&format!(
        "{} is valid: interfaces {}, rules {}, set entries {}",
        source.path.display(),
        file.policy.interfaces.len(),
        file.policy.rules.len(),
        sets.values().map(Set::len).sum::<usize>(),
    ));
    Ok(())
}

/// Only warnings, since a config may be checked on another machine than the one that it is for.
fn absences(policy: &Policy) -> Vec<String> {
    let host = match Prober::default().host() {
        Ok(host) => host,
        Err(cause) => return vec![format!("the names of interfaces were not checked: {cause}")],
    };
    let interfaces = policy.interfaces.iter().filter_map(|(name, interface)| {
        let required = if interface.is_required() { " is required" } else { "" };
        Some(format!("interface {name}{required}: {}", host.absence(name, policy)?))
    });
    let forwards = policy.forwards.iter().flat_map(|(name, forward)| {
        let causes = forward.devices().iter().filter_map(|device| host.absence(device, policy));
        causes.map(move |cause| format!("forward {name}: {cause}"))
    });
    let twins = policy.interfaces.keys().find_map(|name| host.twin(name, policy));
    interfaces.chain(twins).chain(forwards).chain(host.absences_in_rules(policy)).collect()
}

/// Checks a config without opening the files that it names.
pub fn check_text(bytes: &[u8]) -> std::result::Result<(), String> {
    let text = xdpd_lists::decode_text(bytes)?;
    let source = Source::new(Path::new("xdpd.toml"), None);
    let rules =
        source.parse(text.into()).map_err(|cause| cause.message)?.layers.file.policy.rules.clone();
    crate::policy::Comparison::of(&rules).all_hidden().for_each(drop);
    Ok(())
}

/// The way out of a lockout, so nothing that is wrong with the stored state may stop it.
fn clean_up(cli: &Cli) -> Result<()> {
    capabilities::require()?;
    let mut prober = Prober::default();
    let host = prober.host().inspect_err(|cause| tracing::warn!("{cause}")).unwrap_or_default();
    for name in dataplane::clean_up(&cli.pin_dir, &host)? {
        say(&format!("detached {name}"));
    }
    if store::path_in(&cli.state_dir).exists() {
        match restore_nics(&cli.state_dir, &mut prober) {
            Err(cause) if cause.kind == Kind::Conflict => {
                return Err(cause);
            }
            Err(cause) => tracing::warn!("NIC settings were not put back: {cause}"),
            Ok(()) => {}
        }
    }
    if cli.purge { store::purge(&cli.state_dir) } else { Ok(()) }
}

fn restore_nics(state_dir: &Path, prober: &mut Prober) -> Result<()> {
    let mut store = Store::open(state_dir)?;
    let host = prober.host()?;
    Nics::read(&store)?.restore_others(&nic::Values::new(), &host, prober, &mut store)
}

fn generate_docs(dir: &Path) -> Result<()> {
    let write = || {
        clap_mangen::generate_to(Cli::command(), dir)?;
        [Shell::Bash, Shell::Fish, Shell::Zsh].into_iter().try_for_each(|shell| {
            clap_complete::generate_to(shell, &mut Cli::command(), "xdpd", dir).map(drop)
        })
    };
    write().context(format_args!("cannot write into {}", dir.display()))
}
