//! `--confirm` and `--output` may stand anywhere on the line, but not every command takes them.

use clap::error::ErrorKind;
use clap::{Arg, ArgMatches, CommandFactory, FromArgMatches};

use crate::cli::Cli;
use crate::output::Output;

/// The commands that take `--confirm`, each by its last word.
const CHANGES: [&str; 12] = [
    "attach", "detach", "block", "unblock", "reload", "reset", "add", "del", "load", "destroy",
    "set", "replace",
];
const WITHOUT_JSON: [&str; 2] = ["top", "capture"];

/// The command line, with each command's help showing only the flags that it takes.
pub fn command() -> clap::Command {
    let root = Cli::command();
    let flags: Vec<Arg> = root.get_arguments().cloned().collect();
    hide_foreign_flags(root, &flags)
}

fn hide_foreign_flags(command: clap::Command, flags: &[Arg]) -> clap::Command {
    if command.has_subcommands() {
        return command.mut_subcommands(|inner| hide_foreign_flags(inner, flags));
    }
    let name = command.get_name().to_owned();
    let foreign = flags.iter().filter(|flag| match flag.get_id().as_str() {
        "confirm" => !CHANGES.contains(&&*name),
        "output" => WITHOUT_JSON.contains(&&*name),
        _ => false,
    });
    // Hide a global flag by adding a hidden copy: a command's own flag overrides a global one.
    command.args(foreign.map(|flag| flag.clone().hide(true)))
}

/// Parses the command line. An error comes with the output format that seems to be wanted.
pub fn parse() -> Result<Cli, (clap::Error, Output)> {
    let parsed = command().try_get_matches().and_then(|matches| {
        let (cli, name) = (Cli::from_arg_matches(&matches)?, last_word(&matches));
        let refuse = |cause| Err(clap::Error::raw(ErrorKind::ArgumentConflict, cause));
        if cli.confirm.is_some() && !CHANGES.contains(&name) {
            return refuse("--confirm goes only with a command that changes the policy\n");
        }
        if cli.output == Output::Json && WITHOUT_JSON.contains(&name) {
            return refuse("top and capture have no JSON form; stats and explain do\n");
        }
        Ok(cli)
    });
    parsed.map_err(|cause| (cause, if asks_for_json() { Output::Json } else { Output::Text }))
}

/// Looks for `-o json` in the raw arguments, since clap may have stopped at an earlier error.
fn asks_for_json() -> bool {
    let words: Vec<_> = std::env::args_os().collect();
    words.windows(2).any(|pair| (pair[0] == "-o" || pair[0] == "--output") && pair[1] == "json")
        || words
            .iter()
            .any(|word| ["-ojson", "-o=json", "--output=json"].iter().any(|form| word == form))
}

fn last_word(matches: &ArgMatches) -> &str {
    let words = std::iter::successors(matches.subcommand(), |(_, inner)| inner.subcommand());
    words.last().map_or("", |(word, _)| word)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_an_example() {
        fn check(command: &clap::Command) {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(help.contains("xdpctl "), "{} has no example", command.get_name());
            command.get_subcommands().filter(|inner| !inner.is_hide_set()).for_each(check);
        }
        command().debug_assert();
        check(&command());
    }
}
