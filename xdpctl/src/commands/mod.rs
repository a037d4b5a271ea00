//! Turns each command into its call, and the answer into output.

mod change;
mod inspect;
mod save;
mod show;

use xdpd_proto::BLOCK_SET;
use xdpd_proto::v1::*;

use crate::cli::{
    Cli, Command, FleetCommand, ForwardCommand, GuardCommand, NetworkCommand, PoolCommand,
    RuleCommand, Scope, SetCommand,
};
use crate::failure::Result;
use change::report::{ChangeKind, report};
use change::send::Sender;
use change::{entries, load};
use inspect::{capture, doctor, explain, profile, traffic};
use save::{backup, docs, export};
use show::{attack, fleet, guard, listings, stats, status, why};

pub async fn run(cli: Cli) -> Result {
    let (daemon, output, confirm_seconds) = (&cli.address, cli.output, cli.confirm.unwrap_or(0));
    let connect = async || daemon.connect().await;
    let mut sender = Sender { address: daemon, confirm_seconds, scope: Scope::default() };
    macro_rules! send {
        ($call:ident, $message:expr) => {
            sender.send($message, async |client, request| client.$call(request).await).await?
        };
    }
    let mut kind = ChangeKind::Plain;
    let answer = match cli.command {
        Command::GenerateDocs { dir } => return docs::generate(&dir),
        Command::Status => return status::show(daemon, output).await,
        Command::Stats => return stats::show(daemon, output).await,
        Command::Top(arguments) => return crate::top::run(daemon, arguments).await,
        Command::Traffic(arguments) => return traffic::run(daemon, output, arguments).await,
        Command::Guard(GuardCommand::Status) => return guard::status(daemon, output).await,
        Command::Guard(GuardCommand::Log { since, dst }) => {
            let request = ListAttacksRequest {
                since: since.map(|time| time.to_string()),
                dst: dst.unwrap_or_default(),
            };
            return guard::log(daemon, output, request).await;
        }
        Command::Guard(GuardCommand::Show { id, pcap }) => {
            return attack::show(daemon, output, id, pcap).await;
        }
        Command::Guard(GuardCommand::Services { dst }) => {
            return guard::services(daemon, output, dst).await;
        }
        Command::Guard(GuardCommand::Forget { address, all }) => {
            let request = ForgetSourcesRequest { address: address.unwrap_or_default(), all };
            return guard::forget(daemon, output, request).await;
        }
        Command::Fleet(FleetCommand::Status) => return fleet::status(daemon, output).await,
        Command::Why { address, at } => {
            let request = WhyRequest { address, at: at.map(|time| time.to_string()) };
            return why::run(daemon, output, request).await;
        }
        Command::Capture(arguments) => return capture::run(daemon, *arguments).await,
        Command::Explain(arguments) => return explain::run(daemon, output, *arguments).await,
        Command::Doctor { interface } => return doctor::run(daemon, output, interface).await,
        Command::Profile { seconds } => {
            return profile::run(connect().await?, output, seconds).await;
        }
        Command::Export { lists } => return export::run(connect().await?, output, lists).await,
        Command::Backup { file } => return backup::run(connect().await?, output, &file).await,
        Command::Rule(RuleCommand::List) => return listings::rules(daemon, output).await,
        Command::Pool(PoolCommand::List) => return listings::pools(daemon, output).await,
        Command::Forward(ForwardCommand::List) => return listings::forwards(daemon, output).await,
        Command::Set(SetCommand::List { set }) => match set {
            None => return listings::sets(daemon, output).await,
            Some(set) => return listings::entries(daemon, output, set).await,
        },
        Command::Set(SetCommand::Test { set, address }) => {
            return listings::test(daemon, output, TestAddressRequest { set, address }).await;
        }

        Command::Attach { interfaces, settings } => {
            let settings = Some(settings.0);
            send!(attach, AttachRequest { interfaces, settings, confirm_seconds })
        }
        Command::Detach { interfaces, all } => {
            send!(detach, DetachRequest { interfaces, all, confirm_seconds })
        }
        Command::Block(new) => entries::add(sender, BLOCK_SET.into(), new).await?,
        Command::Unblock(old) => {
            kind = if old.by.is_none() { ChangeKind::MustUncover } else { ChangeKind::Plain };
            entries::remove(sender, BLOCK_SET.into(), old).await?
        }
        Command::Set(SetCommand::Add { set, new }) => entries::add(sender, set, new).await?,
        Command::Set(SetCommand::Del { set, old }) => entries::remove(sender, set, old).await?,
        Command::Set(SetCommand::Load(arguments)) => {
            kind = ChangeKind::Load;
            load::run(&sender, *arguments).await?
        }
        Command::Set(SetCommand::Destroy { set }) => {
            send!(destroy_set, DestroySetRequest { set, confirm_seconds })
        }
        Command::Rule(RuleCommand::Add(rule)) => {
            sender.scope = rule.scope;
            send!(add_rule, rule.into_request(confirm_seconds)?)
        }
        Command::Rule(RuleCommand::Replace(rule)) => {
            send!(replace_rule, rule.into_request(confirm_seconds)?)
        }
        Command::Rule(RuleCommand::Del { name, scope }) => {
            sender.scope = scope;
            send!(delete_rule, DeleteRuleRequest { name, fleet: scope.fleet, confirm_seconds })
        }
        Command::Fleet(choice @ (FleetCommand::Restore | FleetCommand::Forget)) => {
            let request = SettleFleetRequest { restore: matches!(choice, FleetCommand::Restore) };
            connect().await?.settle_fleet(request).await?.into_inner()
        }
        Command::Pool(PoolCommand::Set { name, settings }) => {
            let settings = Some(settings.0);
            send!(set_pool, SetPoolRequest { name, settings, confirm_seconds })
        }
        Command::Pool(PoolCommand::Del { name }) => {
            send!(delete_pool, DeletePoolRequest { name, confirm_seconds })
        }
        Command::Forward(ForwardCommand::Set { name, settings }) => {
            let settings = Some(settings.0);
            send!(set_forward, SetForwardRequest { name, settings, confirm_seconds })
        }
        Command::Forward(ForwardCommand::Del { name }) => {
            send!(delete_forward, DeleteForwardRequest { name, confirm_seconds })
        }
        Command::Guard(GuardCommand::Set(settings)) => {
            send!(set_guard, SetGuardRequest { settings: Some(settings.0), confirm_seconds })
        }
        Command::Guard(GuardCommand::Network(NetworkCommand::Set { name, settings })) => {
            send!(
                set_network,
                SetNetworkRequest { name, settings: Some(settings.0), confirm_seconds }
            )
        }
        Command::Guard(GuardCommand::Network(NetworkCommand::Del { name })) => {
            send!(delete_network, DeleteNetworkRequest { name, confirm_seconds })
        }
        Command::Reload { dry_run, set } => {
            kind = if dry_run { ChangeKind::DryRun } else { ChangeKind::Plain };
            let set = set.unwrap_or_default();
            send!(reload, ReloadRequest { dry_run, set, confirm_seconds })
        }
        Command::Reset { all } => send!(reset, ResetRequest { all, confirm_seconds }),
        Command::Confirm => connect().await?.confirm(ConfirmRequest {}).await?.into_inner(),
        Command::Rollback => connect().await?.rollback(RollbackRequest {}).await?.into_inner(),
    };
    report(&answer, kind, output)
}
