//! Turns each command into its call, and the answer into output.

mod capture;
mod docs;
mod doctor;
mod explain;
mod export;
mod listings;
mod load;
mod profile;
mod stats;
mod status;

use xdpd_proto::BLOCK_SET;
use xdpd_proto::v1::*;

use crate::cli::{Cli, Command, ForwardCommand, NewEntries, PoolCommand, RuleCommand, SetCommand};
use crate::failure::{Failure, Result};
use crate::output::{Output, complain, plain};

pub async fn run(cli: Cli, output: Output) -> Result {
    if cli.confirm.is_some() && !cli.command.is_change() {
        return Err(Failure::Usage(
            "--confirm goes only with a command that changes the policy".into(),
        ));
    }
    let confirm_seconds = cli.confirm.unwrap_or(0);
    let connect = async || cli.address.connect().await;
    let add = |set, NewEntries { entries, ttl }| AddEntriesRequest {
        set,
        entries,
        ttl_seconds: ttl.seconds,
        confirm_seconds,
    };
    let mut tone = Tone::Plain;
    let answer = match cli.command {
        Command::GenerateDocs { dir } => return docs::generate(&dir),
        Command::Status => return status::show(connect().await?, output).await,
        Command::Stats => return stats::show(connect().await?, output).await,
        Command::Top(_) | Command::Capture(_) if output.is_json() => {
            let advice = "top and capture have no JSON form; stats and explain do";
            return Err(Failure::Usage(advice.into()));
        }
        Command::Top(arguments) => return crate::top::run(&cli.address, arguments).await,
        Command::Capture(arguments) => return capture::run(&cli.address, arguments).await,
        Command::Explain(arguments) => return explain::run(&cli.address, output, *arguments).await,
        Command::Doctor { interface } => return doctor::run(&cli.address, output, interface).await,
        Command::Profile { seconds } => {
            return profile::run(connect().await?, output, seconds).await;
        }
        Command::Export { lists } => return export::run(connect().await?, output, lists).await,
        Command::Rule(RuleCommand::List) => return listings::rules(connect().await?, output).await,
        Command::Pool(PoolCommand::List) => return listings::pools(connect().await?, output).await,
        Command::Forward(ForwardCommand::List) => {
            return listings::forwards(connect().await?, output).await;
        }
        Command::Set(SetCommand::List { set: None }) => {
            return listings::sets(connect().await?, output).await;
        }
        Command::Set(SetCommand::List { set: Some(set) }) => {
            return listings::entries(connect().await?, output, set).await;
        }
        Command::Set(SetCommand::Test { set, address }) => {
            return listings::test(connect().await?, output, TestAddressRequest { set, address })
                .await;
        }

        Command::Attach { interfaces, settings } => {
            let settings = Some(settings.into());
            connect().await?.attach(AttachRequest { interfaces, settings, confirm_seconds }).await
        }
        Command::Detach { interfaces, all } => {
            connect().await?.detach(DetachRequest { interfaces, all, confirm_seconds }).await
        }
        Command::Block(entries) => {
            connect().await?.add_entries(add(BLOCK_SET.into(), entries)).await
        }
        Command::Unblock { entries } => {
            tone = Tone::MustUncover;
            let set = BLOCK_SET.into();
            connect()
                .await?
                .remove_entries(RemoveEntriesRequest { set, entries, confirm_seconds })
                .await
        }
        Command::Set(SetCommand::Add { set, entries }) => {
            connect().await?.add_entries(add(set, entries)).await
        }
        Command::Set(SetCommand::Del { set, entries }) => {
            connect()
                .await?
                .remove_entries(RemoveEntriesRequest { set, entries, confirm_seconds })
                .await
        }
        Command::Set(SetCommand::Load(arguments)) => {
            tone = Tone::Load;
            Ok(load::run(connect().await?, arguments, confirm_seconds).await?.into())
        }
        Command::Set(SetCommand::Destroy { set }) => {
            connect().await?.destroy_set(DestroySetRequest { set, confirm_seconds }).await
        }
        Command::Rule(RuleCommand::Add(rule)) => {
            let request = rule.into_request(confirm_seconds)?;
            connect().await?.add_rule(request).await
        }
        Command::Rule(RuleCommand::Del { name }) => {
            connect().await?.delete_rule(DeleteRuleRequest { name, confirm_seconds }).await
        }
        Command::Pool(PoolCommand::Set { name, settings }) => {
            let settings = Some(settings.into());
            connect().await?.set_pool(SetPoolRequest { name, settings, confirm_seconds }).await
        }
        Command::Pool(PoolCommand::Del { name }) => {
            connect().await?.delete_pool(DeletePoolRequest { name, confirm_seconds }).await
        }
        Command::Forward(ForwardCommand::Set { name, settings }) => {
            let settings = Some(settings.into());
            connect()
                .await?
                .set_forward(SetForwardRequest { name, settings, confirm_seconds })
                .await
        }
        Command::Forward(ForwardCommand::Del { name }) => {
            connect().await?.delete_forward(DeleteForwardRequest { name, confirm_seconds }).await
        }
        Command::Reload { dry_run, set } => {
            tone = if dry_run { Tone::DryRun } else { Tone::Plain };
            let set = set.unwrap_or_default();
            connect().await?.reload(ReloadRequest { dry_run, set, confirm_seconds }).await
        }
        Command::Reset => connect().await?.reset(ResetRequest { confirm_seconds }).await,
        Command::Confirm => connect().await?.confirm(ConfirmRequest {}).await,
        Command::Rollback => connect().await?.rollback(RollbackRequest {}).await,
    };
    report(&answer?.into_inner(), tone, output)
}

/// What is special about reporting a change.
#[derive(Clone, Copy, PartialEq)]
enum Tone {
    Plain,
    DryRun,
    Load,
    /// It has failed its purpose if an address is still covered.
    MustUncover,
}

fn report(result: &ChangeResult, tone: Tone, output: Output) -> Result {
    output.show(result, |result| {
        let mut text: String = result.differences.iter().map(|line| plain(line) + "\n").collect();
        if tone == Tone::Load {
            text += &format!("loaded {} entries; ", result.entries);
        }
        text += &match (result.changed, tone) {
            (true, Tone::DryRun) => "the config is valid; nothing was applied\n".into(),
            (true, _) => format!("changed, now at revision {}\n", result.revision),
            (false, _) => "unchanged\n".into(),
        };
        if let Some(deadline) = &result.confirm_by {
            text += &format!(
                "run `xdpctl confirm` by {}, or the pending change is undone\n",
                plain(deadline)
            );
        }
        text
    })?;
    result.warnings.iter().for_each(|warning| complain("warning", warning));
    let has_failed = tone == Tone::MustUncover && !result.still_covered.is_empty();
    let label = if has_failed { "xdpctl" } else { "warning" };
    result.still_covered.iter().for_each(|cause| complain(label, cause));
    if has_failed { Err(Failure::Answer(1)) } else { Ok(()) }
}
