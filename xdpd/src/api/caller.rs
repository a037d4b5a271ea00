//! Who is calling, and what they may do.

use std::sync::Arc;

use tonic::Status;
use xdpd_policy::error::{Error, error, quoted};
use xdpd_policy::{Client, ClientTag, Holder, Name, Policy, Role, Session};
use xdpd_proto::SESSION_KEY;
use xdpd_proto::v1::ChangeResult;

use super::status::OrStatus;
use crate::daemon::Daemon;
use crate::engine::{Change, Request};
use crate::transport::Peer;

pub struct Caller {
    /// Identifies the caller in the log.
    pub name: String,
    /// The caller's SSH session, which its changes must not cut off.
    pub session: Option<Session>,
    /// Absent for a local caller.
    client: Option<Client>,
    /// The policy that was in force when the call began.
    policy: Arc<Policy>,
}

impl Caller {
    /// Checks a remote caller on every call, so that a reload can revoke an open connection.
    pub fn of<T>(request: &tonic::Request<T>, daemon: &Daemon) -> Result<Self, Status> {
        let (name, client) = match request.extensions().get::<Peer>() {
            Some(Peer::Local { uid, pid }) => (format!("uid={uid} pid={}", pid.unwrap_or(0)), None),
            Some(Peer::Remote { chain }) => {
                let client = daemon.remote.identify(chain)?;
                (format!("subject={}", quoted(&client.subject)), Some(client))
            }
            None => return Err(Status::unauthenticated("the connection has no identity")),
        };
        let session =
            request.metadata().get(SESSION_KEY).map(|value| value.to_str().unwrap_or_default());
        let session = session.map(|text| text.trim().parse()).transpose();
        let session =
            session.map_err(|cause| error!(Invalid, "{SESSION_KEY}: {cause}")).or_status()?;
        Ok(Self { name, session, client, policy: daemon.engine.snapshot().policy.clone() })
    }

    /// Returns a request from this caller, with no changes yet.
    pub fn request(&self) -> Request {
        Request { caller: self.name.clone(), session: self.session, ..Request::default() }
    }

    pub async fn submit(
        &self,
        daemon: &Daemon,
        request: Request,
        is_for_fleet: bool,
    ) -> Result<ChangeResult, Status> {
        let receipt = if is_for_fleet {
            self.allow(|_| false, "a change to the fleet takes the role admin")?;
            daemon.services.fleet.write(request).await
        } else {
            self.must_be_allowed(&request.changes, request.confirm_seconds)?;
            daemon.engine.transact(request).await
        };
        receipt.map(Into::into).or_status()
    }

    pub fn is_admin(&self) -> bool {
        self.client.as_ref().is_none_or(|client| client.role == Role::Admin)
    }

    /// Returns the tag that marks a non-admin client's entries, the only ones it may remove.
    pub fn tag(&self) -> Option<ClientTag> {
        let client = self.client.as_ref().filter(|_| !self.is_admin())?;
        Some(ClientTag::of(&client.subject))
    }

    /// Returns the holder under which this caller's entries are stored: `holder`, plus any tag.
    pub fn own(&self, holder: Holder) -> Holder {
        self.tag().map_or(holder.clone(), |tag| holder.added_by(&tag))
    }

    /// Returns whether very wide prefixes are refused. An admin may add them without `force` if no
    /// rule drops the set's members, as with a list of private networks.
    pub fn is_width_checked(&self, set: &Name, force: bool) -> Result<bool, Error> {
        if force && !self.is_admin() {
            return Err(error!(Forbidden, "--force takes the role admin"));
        }
        Ok(!force && (!self.is_admin() || set.is_block() || self.policy.restricts_members_of(set)))
    }

    pub fn must_be_admin(&self) -> Result<(), Status> {
        self.allow(|_| false, "that takes the role admin")
    }

    pub fn must_own_set(&self, set: &str) -> Result<(), Status> {
        let is_theirs = |client: &Client| client.sets.iter().any(|name| **name == *set);
        self.allow(is_theirs, &format!("set {set} is not among its sets"))
    }

    /// A wait for confirmation holds up everyone else's changes, so only an admin may start one.
    fn must_be_allowed(&self, changes: &[Change], confirm_seconds: u32) -> Result<(), Status> {
        if confirm_seconds > 0 || changes.is_empty() {
            self.must_be_admin()?;
        }
        changes.iter().try_for_each(|change| match change {
            Change::AddEntries { set, .. } | Change::RemoveEntries { set, .. } => {
                self.must_own_set(set)
            }
            _ => self.must_be_admin(),
        })
    }

    fn allow(&self, is_enough: impl Fn(&Client) -> bool, cause: &str) -> Result<(), Status> {
        match &self.client {
            Some(client) if client.role != Role::Admin && !is_enough(client) => {
                tracing::warn!(caller = %self.name, "refused: {cause}");
                let (subject, role) = (quoted(&client.subject), client.role);
                let refusal = format!("client {subject} has the role {role}, and {cause}");
                Err(Status::permission_denied(refusal))
            }
            _ => Ok(()),
        }
    }
}
