//! Sends a change, and warns first if it would cut off the caller's own SSH session.

use std::io::{IsTerminal, Write, stderr, stdin};

use tonic::{Code, Request, Response, Status};
use xdpd_proto::v1::ChangeResult;
use xdpd_proto::{CUTS_OFF_KEY, SESSION_KEY};

use crate::cli::Scope;
use crate::client::{Address, Client};
use crate::failure::{Failure, Result};
use crate::output::complain;

type Answer = std::result::Result<Response<ChangeResult>, Status>;

pub struct Sender<'a> {
    pub address: &'a Address,
    pub confirm_seconds: u32,
    pub scope: Scope,
}

impl Sender<'_> {
    pub async fn send<T: Clone>(
        &self,
        message: T,
        call: impl AsyncFn(&mut Client, Request<T>) -> Answer,
    ) -> Result<ChangeResult> {
        self.send_on(self.address.connect_to_current().await?, message, call).await
    }

    pub async fn send_on<T: Clone>(
        &self,
        mut client: Client,
        message: T,
        call: impl AsyncFn(&mut Client, Request<T>) -> Answer,
    ) -> Result<ChangeResult> {
        let mut request = Request::new(message.clone());
        if let Some(Ok(session)) = self.address.ssh_session().map(|ssh| ssh.to_string().parse()) {
            request.metadata_mut().insert(SESSION_KEY, session);
        }
        let answer = match call(&mut client, request).await {
            // Warn, then resend without the session. After the change, no warning would arrive.
            Err(refusal) if refusal.metadata().contains_key(CUTS_OFF_KEY) => {
                self.warn(refusal.message()).await?;
                call(&mut client, Request::new(message)).await
            }
            answer => answer,
        };
        Ok(answer?.into_inner())
    }

    /// Warns, and fails if a person at a terminal declines. A script is not asked, and goes on.
    async fn warn(&self, cause: &str) -> Result {
        let advice = match self.confirm_seconds {
            0 if self.scope.fleet => "with `--ttl 60s`, a ban or a rule would end by itself".into(),
            0 => "with `--confirm 60s`, it would be undone unless you confirm it".into(),
            seconds => {
                format!("by --confirm, it is undone after {seconds} s unless you confirm it")
            }
        };
        complain("warning", &format!("{cause}; {advice}"));
        if self.confirm_seconds > 0 || !stdin().is_terminal() || !stderr().is_terminal() {
            return Ok(());
        }
        write!(stderr(), "Make the change all the same? [y/N] ")?;
        // Read on another thread, so that the connection stays alive.
        match tokio::task::spawn_blocking(|| stdin().lines().next()).await {
            Ok(Some(Ok(line))) if matches!(&*line.trim().to_lowercase(), "y" | "yes") => Ok(()),
            _ => Err(Failure::Refused(Code::Cancelled, "nothing was changed".into())),
        }
    }
}
