//! The calls of the service `xdpd.v1.Xdpd`.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use itertools::Itertools;
use tonic::{Request, Response, Status, Streaming};
use xdpd_policy::error::{Result, error};
use xdpd_policy::{Name, Time, Url, check_known};
use xdpd_proto::v1::change::Change as Step;
use xdpd_proto::v1::xdpd_server::Xdpd;
use xdpd_proto::v1::{self, *};

use super::caller::Caller;
use super::requests::{add_step, address, given, is_for_fleet, optional, parse};
use super::status::OrStatus;
use super::streams::{self, Outgoing, Permits, outgoing};
use super::watching::{self, TrafficQuery, read_stats};
use super::{explain, uploads};
use crate::daemon::Daemon;
use crate::engine::{self, Snapshot};
use crate::insight::capture::Capture;
use crate::insight::profile::Profile;
use crate::report::listings;
use crate::{backup, doctor};

const RULES_PER_PAGE: usize = 256;
const ENTRIES_PER_PAGE: usize = 8192;

type Reply<T> = Result<Response<T>, Status>;

pub struct Service {
    daemon: Arc<Daemon>,
    uploads: Permits,
    downloads: Permits,
    watches: Permits,
    /// Separate from `uploads`, so that a client with the role `sets` cannot hold up a reload.
    reloads: Permits,
    inquiries: Permits,
    backups: Permits,
}

impl Service {
    pub fn new(daemon: Arc<Daemon>) -> Self {
        Self {
            daemon,
            uploads: Permits::new(4, "loads"),
            downloads: Permits::new(32, "listings"),
            watches: Permits::new(64, "watches"),
            reloads: Permits::new(4, "reloads"),
            inquiries: Permits::new(4, "explanations and check-ups"),
            backups: Permits::new(2, "backups"),
        }
    }

    fn caller<T>(&self, request: &Request<T>) -> Result<Caller, Status> {
        Caller::of(request, &self.daemon)
    }

    /// Checks the caller and returns the current snapshot. Every role may read.
    fn read<T>(&self, request: &Request<T>) -> Result<Arc<Snapshot>, Status> {
        self.caller(request).map(|_| self.daemon.engine.snapshot())
    }

    /// Serves a read-only call for any role. `answer` runs on a blocking thread.
    async fn read_blocking<T, R: Send + 'static>(
        &self,
        request: &Request<T>,
        answer: fn(&Daemon) -> R,
    ) -> Reply<R> {
        self.caller(request)?;
        let daemon = self.daemon.clone();
        blocking(move || Ok(answer(&daemon))).await
    }

    async fn change<T>(&self, request: Request<T>, step: fn(T) -> Step) -> Reply<ChangeResult> {
        let caller = self.caller(&request)?;
        let (mut change, step) = (caller.request(), step(request.into_inner()));
        let is_for_fleet = is_for_fleet(&step);
        change.confirm_seconds = add_step(&mut change, &caller, step).or_status()?;
        caller.submit(&self.daemon, change, is_for_fleet).await.map(Response::new)
    }

    fn admin<T>(&self, request: &Request<T>) -> Result<String, Status> {
        let caller = self.caller(request)?;
        caller.must_be_admin().map(|()| caller.name)
    }
}

fn known_set(snapshot: &Snapshot, name: &str) -> Result<Name, Status> {
    let name = parse("set", name).or_status()?;
    check_known("set", &name, &snapshot.state.layers.sets).map(|()| name).or_status()
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Reply<T> {
    crate::threads::blocking(work).await.or_status().map(Response::new)
}

/// Defines the calls that make one change each. `async_trait` does not look inside a macro, so this
/// spells out the signature that `async_trait` would generate for an `async fn`.
macro_rules! change_calls {
    ($($call:ident($Request:ty) => $step:ident;)+) => {$(
        fn $call<'service: 'call, 'call>(
            &'service self,
            request: Request<$Request>,
        ) -> BoxFuture<'call, Reply<ChangeResult>> {
            Box::pin(self.change(request, Step::$step))
        }
    )+};
}

#[tonic::async_trait]
impl Xdpd for Service {
    type WatchStatsStream = Outgoing<Stats>;
    type ListRulesStream = Outgoing<ListRulesResponse>;
    type ListEntriesStream = Outgoing<ListEntriesResponse>;
    type ExplainStream = Outgoing<ExplainResponse>;
    type CaptureStream = Outgoing<CaptureResponse>;
    type ExportStream = Outgoing<ExportResponse>;
    type BackupStream = Outgoing<BackupResponse>;

    change_calls! {
        attach(AttachRequest) => Attach;
        detach(DetachRequest) => Detach;
        add_rule(AddRuleRequest) => AddRule;
        replace_rule(ReplaceRuleRequest) => ReplaceRule;
        delete_rule(DeleteRuleRequest) => DeleteRule;
        add_entries(AddEntriesRequest) => AddEntries;
        remove_entries(RemoveEntriesRequest) => RemoveEntries;
        destroy_set(DestroySetRequest) => DestroySet;
        set_pool(SetPoolRequest) => SetPool;
        delete_pool(DeletePoolRequest) => DeletePool;
        set_forward(SetForwardRequest) => SetForward;
        delete_forward(DeleteForwardRequest) => DeleteForward;
        reset(ResetRequest) => Reset;
        set_guard(SetGuardRequest) => SetGuard;
        set_network(SetNetworkRequest) => SetNetwork;
        delete_network(DeleteNetworkRequest) => DeleteNetwork;
    }

    async fn get_status(&self, request: Request<GetStatusRequest>) -> Reply<v1::Status> {
        self.read_blocking(&request, Daemon::status).await
    }

    async fn get_stats(&self, request: Request<GetStatsRequest>) -> Reply<Stats> {
        let (snapshot, rules) = (self.read(&request)?, request.get_ref().rules);
        blocking(move || read_stats(&snapshot, rules)).await
    }

    async fn watch_stats(&self, request: Request<WatchStatsRequest>) -> Reply<Outgoing<Stats>> {
        self.caller(&request)?;
        let daemon = self.daemon.clone();
        Ok(outgoing(self.watches.take()?, move |sink| {
            let is_allowed = || Caller::of(&request, &daemon).is_ok();
            watching::watch_stats(&daemon, *request.get_ref(), is_allowed, sink)
        }))
    }

    async fn traffic(&self, request: Request<TrafficRequest>) -> Reply<TrafficReport> {
        let query = TrafficQuery::of(request.get_ref(), &*self.read(&request)?).or_status()?;
        let daemon = self.daemon.clone();
        if let Some(file) = request.into_inner().file {
            let _permit = self.inquiries.wait().await?;
            return blocking(move || query.answer_from_file(&daemon, file)).await;
        }
        let (_permit, sampling) = (self.watches.take()?, daemon.services.sampling.clone());
        let reader = blocking(move || Ok(sampling.reader())).await?.into_inner();
        tokio::time::sleep(query.time).await;
        blocking(move || Ok(query.answer_live(&daemon, &reader))).await
    }

    async fn get_guard(&self, request: Request<GetGuardRequest>) -> Reply<GuardStatus> {
        let status = |daemon: &Daemon| daemon.services.guard.status(&daemon.engine.snapshot());
        self.read_blocking(&request, status).await
    }

    async fn list_attacks(
        &self,
        request: Request<ListAttacksRequest>,
    ) -> Reply<ListAttacksResponse> {
        self.caller(&request)?;
        let (daemon, ListAttacksRequest { since, dst }) =
            (self.daemon.clone(), request.into_inner());
        blocking(move || {
            let attacks =
                daemon.services.guard.log(optional("since", &since)?, given("dst", &dst)?);
            Ok(ListAttacksResponse { attacks })
        })
        .await
    }

    async fn get_attack(&self, request: Request<GetAttackRequest>) -> Reply<AttackReport> {
        let (daemon, GetAttackRequest { id, packets }) = (self.daemon.clone(), *request.get_ref());
        self.caller(&request)?;
        if packets {
            self.admin(&request)?;
        }
        blocking(move || daemon.services.guard.report(id, packets)).await
    }

    async fn list_services(
        &self,
        request: Request<ListServicesRequest>,
    ) -> Reply<ListServicesResponse> {
        self.caller(&request)?;
        let (daemon, dst) =
            (self.daemon.clone(), given("dst", &request.get_ref().dst).or_status()?);
        blocking(move || Ok(daemon.services.guard.services(dst))).await
    }

    async fn forget_sources(
        &self,
        request: Request<ForgetSourcesRequest>,
    ) -> Reply<ForgetSourcesResponse> {
        self.admin(&request)?;
        let source = match request.get_ref() {
            ForgetSourcesRequest { address, all: true } if address.is_empty() => None,
            ForgetSourcesRequest { address: text, all: false } => Some(address(text).or_status()?),
            _ => return Err(Status::invalid_argument("give an address or all, but not both")),
        };
        let known = self.daemon.services.known_sources.clone();
        blocking(move || Ok(ForgetSourcesResponse { forgotten: known.forget(source)? })).await
    }

    async fn explain(
        &self,
        request: Request<Streaming<ExplainRequest>>,
    ) -> Reply<Self::ExplainStream> {
        let (caller, daemon) = (self.caller(&request)?, self.daemon.clone());
        let mut stream = request.into_inner();
        let first = streams::next(&mut stream).await?.unwrap_or_default();
        if first.config.is_some() {
            caller.must_be_admin()?;
        }
        Ok(outgoing(self.inquiries.wait().await?, move |sink| {
            explain::answer(&daemon, first, stream, sink)
        }))
    }

    async fn capture(&self, request: Request<CaptureRequest>) -> Reply<Self::CaptureStream> {
        let (caller, daemon) = (self.admin(&request)?, self.daemon.clone());
        Ok(outgoing(self.watches.take()?, move |sink| {
            let matches = super::requests::filter(request.get_ref().filter.as_ref())?;
            let mut capture = Capture::start(&daemon.engine, request.get_ref().clone(), matches)?;
            let interface = capture.interface.to_string();
            tracing::info!(%caller, "capture on {interface}");
            let mut message = CaptureResponse { interface, ..CaptureResponse::default() };
            while Caller::of(&request, &daemon).is_ok() && sink.send(message) {
                message = capture.next()?;
            }
            Ok(())
        }))
    }

    async fn doctor(&self, request: Request<DoctorRequest>) -> Reply<Diagnosis> {
        self.caller(&request)?;
        let (request, engine) = (request.into_inner(), self.daemon.engine.clone());
        let only = Some(&request.interface).filter(|name| !name.is_empty());
        let only = only.map(|name| parse("interface", name)).transpose().or_status()?;
        let _permit = self.inquiries.wait().await?;
        blocking(move || doctor::examine(&engine, only, &request)).await
    }

    async fn profile(&self, request: Request<ProfileRequest>) -> Reply<ProfileReport> {
        self.admin(&request)?;
        let seconds = match request.get_ref().seconds {
            0 => 5,
            seconds @ ..=300 => seconds,
            _ => return Err(Status::invalid_argument("a profile lasts at most 300 seconds")),
        };
        let (_permit, snapshot) = (self.watches.take()?, self.daemon.engine.snapshot());
        let profile = blocking(move || Profile::start(&snapshot)).await?.into_inner();
        tokio::time::sleep(Duration::from_secs(seconds.into())).await;
        let snapshot = self.daemon.engine.snapshot();
        blocking(move || profile.finish(&snapshot)).await
    }

    async fn list_interfaces(
        &self,
        request: Request<ListInterfacesRequest>,
    ) -> Reply<ListInterfacesResponse> {
        let interfaces = listings::interfaces(&*self.read(&request)?);
        Ok(Response::new(ListInterfacesResponse { interfaces }))
    }

    async fn list_rules(&self, request: Request<ListRulesRequest>) -> Reply<Self::ListRulesStream> {
        let snapshot = self.read(&request)?;
        Ok(outgoing(self.downloads.wait().await?, move |sink| {
            for page in &(0..snapshot.policy.rules.len()).chunks(RULES_PER_PAGE) {
                let rules =
                    page.map(|position| listings::rule(&snapshot, position)).try_collect()?;
                if !sink.send(ListRulesResponse { rules }) {
                    break;
                }
            }
            Ok(())
        }))
    }

    async fn stream_entries(
        &self,
        request: Request<Streaming<AddEntriesRequest>>,
    ) -> Reply<ChangeResult> {
        self.caller(&request)?;
        uploads::add_streamed(&self.daemon, request).await.map(Response::new)
    }

    async fn load_set(&self, request: Request<Streaming<LoadSetRequest>>) -> Reply<ChangeResult> {
        let caller = self.caller(&request)?;
        let stream = request.into_inner();
        uploads::load_streamed(&self.daemon, &self.uploads, caller, stream).await.map(Response::new)
    }

    async fn test_address(
        &self,
        request: Request<TestAddressRequest>,
    ) -> Reply<TestAddressResponse> {
        let (snapshot, asked) = (self.read(&request)?, request.into_inner());
        let set = &snapshot.state.layers.sets[&known_set(&snapshot, &asked.set)?];
        let address = address(&asked.address).or_status()?;
        let entry = set.container(address);
        let exclusion = set.exclusion(address, &snapshot.state.layers.sets);
        Ok(Response::new(TestAddressResponse {
            member: entry.is_some() && exclusion.is_none(),
            entry: entry.map(|entry| listings::entry(set, entry)),
            excluded_by: exclusion.map(|prefix| prefix.to_string()),
        }))
    }

    async fn why(&self, request: Request<WhyRequest>) -> Reply<WhyResponse> {
        self.caller(&request)?;
        let address = address(&request.get_ref().address).or_status()?;
        let at: Option<Time> = optional("at", &request.get_ref().at).or_status()?;
        if let Some(at) = at.filter(|&at| at > Time::now().after_seconds(1)) {
            let cause = format!("{at} has not come yet; give a past time");
            return Err(Status::invalid_argument(cause));
        }
        let (permit, daemon) = (self.inquiries.wait().await?, self.daemon.clone());
        blocking(move || {
            let _permit = permit;
            let mut answer = daemon.history.why(address, at)?;
            if at.is_none() {
                daemon.services.guard.add_to_why(address, &mut answer);
            }
            Ok(answer)
        })
        .await
    }

    async fn get_fleet(&self, request: Request<GetFleetRequest>) -> Reply<FleetStatus> {
        self.caller(&request)?;
        let _permit = self.inquiries.wait().await?;
        self.daemon.services.fleet.status().await.map(Response::new).or_status()
    }

    async fn settle_fleet(&self, request: Request<SettleFleetRequest>) -> Reply<ChangeResult> {
        let (caller, restores) = (self.admin(&request)?, request.get_ref().restore);
        let receipt = self.daemon.services.fleet.settle(&caller, restores).await;
        Ok(Response::new(receipt.or_status()?.into()))
    }

    async fn list_sets(&self, request: Request<ListSetsRequest>) -> Reply<ListSetsResponse> {
        Ok(Response::new(ListSetsResponse { sets: listings::sets(&*self.read(&request)?) }))
    }

    async fn list_entries(
        &self,
        request: Request<ListEntriesRequest>,
    ) -> Reply<Self::ListEntriesStream> {
        let snapshot = self.read(&request)?;
        let set =
            snapshot.state.layers.sets[&known_set(&snapshot, &request.get_ref().set)?].clone();
        Ok(outgoing(self.downloads.wait().await?, move |sink| {
            let entries = set.entries().map(|entry| listings::entry(&set, entry));
            let pages = entries.chunks(ENTRIES_PER_PAGE);
            let send = |entries| sink.send(ListEntriesResponse { entries });
            pages.into_iter().map(Vec::from_iter).all(send);
            Ok(())
        }))
    }

    async fn list_pools(&self, request: Request<ListPoolsRequest>) -> Reply<ListPoolsResponse> {
        Ok(Response::new(ListPoolsResponse { pools: listings::pools(&*self.read(&request)?) }))
    }

    async fn list_forwards(
        &self,
        request: Request<ListForwardsRequest>,
    ) -> Reply<ListForwardsResponse> {
        let forwards = listings::forwards(&*self.read(&request)?);
        Ok(Response::new(ListForwardsResponse { forwards }))
    }

    async fn apply(&self, request: Request<ApplyRequest>) -> Reply<ChangeResult> {
        let caller = self.caller(&request)?;
        let ApplyRequest { changes, expected_revision, confirm_seconds } = request.into_inner();
        let mut request =
            engine::Request { expected_revision, confirm_seconds, ..caller.request() };
        let steps = changes.iter().flat_map(|change| &change.change);
        let for_fleet = steps.filter(|step| is_for_fleet(step)).count();
        if for_fleet != 0 && for_fleet != changes.len() {
            return Err(Status::invalid_argument("either all changes are for the fleet, or none"));
        }
        for (number, change) in (1..).zip(changes) {
            let step = change.change.ok_or_else(|| error!(Invalid, "it is empty"));
            let added = step.and_then(|step| match add_step(&mut request, &caller, step)? {
                0 => Ok(()),
                _ => Err(error!(Invalid, "confirm_seconds belongs on the request as a whole")),
            });
            added.map_err(|cause| cause.prefixed(format!("change {number}"))).or_status()?;
        }
        caller.submit(&self.daemon, request, for_fleet > 0).await.map(Response::new)
    }

    async fn reload(&self, request: Request<ReloadRequest>) -> Reply<ChangeResult> {
        let (caller, daemon) = (self.caller(&request)?, self.daemon.clone());
        caller.must_be_admin()?;
        let ReloadRequest { dry_run, set, confirm_seconds } = request.into_inner();
        let request = engine::Request { dry_run, confirm_seconds, ..caller.request() };
        let permit = self.reloads.wait().await?;
        blocking(move || {
            let _permit = permit;
            let receipt = match set.as_str() {
                "" => daemon.services.reloader.reload(request),
                name => daemon.services.reloader.reload_set(parse("set", name)?, request),
            };
            receipt.map(Into::into)
        })
        .await
    }

    async fn export(&self, request: Request<ExportRequest>) -> Reply<Self::ExportStream> {
        let snapshot = self.read(&request)?;
        let redact = if self.caller(&request)?.is_admin() { Url::redacted } else { Url::withheld };
        let dir = Some(PathBuf::from(request.into_inner().lists_dir)).filter(|dir| *dir != *"");
        Ok(outgoing(self.downloads.wait().await?, move |sink| {
            let Snapshot { state, policy, .. } = &*snapshot;
            crate::config::export(&state.layers, policy, dir.as_deref(), redact, |file, text| {
                sink.send(ExportResponse { file: file.into(), text: text.into() })
            })
        }))
    }

    async fn backup(&self, request: Request<BackupRequest>) -> Reply<Self::BackupStream> {
        let (caller, daemon) = (self.admin(&request)?, self.daemon.clone());
        Ok(outgoing(self.backups.wait().await?, move |sink| {
            tracing::info!(%caller, "backup");
            backup::make(&daemon.engine, &daemon.history, |data| sink.send(BackupResponse { data }))
        }))
    }

    async fn confirm(&self, request: Request<ConfirmRequest>) -> Reply<ChangeResult> {
        let caller = self.admin(&request)?;
        Ok(Response::new(self.daemon.engine.confirm(caller).await.or_status()?.into()))
    }

    async fn rollback(&self, request: Request<RollbackRequest>) -> Reply<ChangeResult> {
        let caller = self.admin(&request)?;
        Ok(Response::new(self.daemon.engine.roll_back(caller).await.or_status()?.into()))
    }
}
