//! Serves the API, with health checks and reflection, on whatever connections it is given.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Server;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;
use tonic_reflection::server::Builder as Reflection;
use xdpd_policy::error::{Context, Result};
use xdpd_proto::v1::xdpd_server::{SERVICE_NAME, XdpdServer};

use super::service::Service;
use crate::daemon::Daemon;
use crate::engine::Handle;
use crate::transport::{Connection, PING_INTERVAL};

const MAX_STREAMS: u32 = 32;
const MAX_MESSAGE_BYTES: usize = 4 << 20;
/// The timeout until a call's response begins. The client's upload counts towards it.
const CALL_TIME: Duration = Duration::from_secs(600);
const HEALTH_INTERVAL: Duration = Duration::from_secs(1);

/// Reports only a stuck engine as unhealthy, since the sockets open after the policy is in force.
async fn report_health(health: HealthReporter, engine: Handle) {
    let mut was_stuck = false;
    loop {
        tokio::time::sleep(HEALTH_INTERVAL).await;
        let is_stuck = engine.stuck_for().is_some();
        if std::mem::replace(&mut was_stuck, is_stuck) == is_stuck {
            continue;
        }
        let status = if is_stuck { ServingStatus::NotServing } else { ServingStatus::Serving };
        tracing::warn!("the engine is {}", if is_stuck { "stuck" } else { "working again" });
        for service in ["", SERVICE_NAME] {
            health.set_service_status(service, status).await;
        }
    }
}

pub async fn serve(daemon: Arc<Daemon>, connections: mpsc::Receiver<Connection>) -> Result<()> {
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_serving::<XdpdServer<Service>>().await;
    tokio::spawn(report_health(health, daemon.engine.clone()));
    let reflection = || {
        Reflection::configure()
            .register_encoded_file_descriptor_set(xdpd_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let service = XdpdServer::new(Service::new(daemon));
    Server::builder()
        .max_concurrent_streams(MAX_STREAMS)
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .timeout(CALL_TIME)
        .add_service(service.max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(health_service)
        .add_service(reflection().build_v1().context("cannot describe the API")?)
        .add_service(reflection().build_v1alpha().context("cannot describe the API")?)
        .serve_with_incoming(ReceiverStream::new(connections).map(Ok::<_, Infallible>))
        .await
        .context("the API stopped")
}
