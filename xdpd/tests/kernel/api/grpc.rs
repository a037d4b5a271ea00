//! The gRPC API, as another program uses it.

use tonic::Code;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;
use xdpd_lab::frame::Packet;
use xdpd_proto::v1::*;

use crate::support::testbed::Testbed;

fn ban(entries: Vec<String>) -> AddEntriesRequest {
    AddEntriesRequest { set: "block".into(), entries, ..Default::default() }
}

#[test]
fn health_and_reflection() {
    let bed = Testbed::new(0, "");
    bed.call(async |_| {
        let channel = bed.channel().await;
        for service in ["", "xdpd.v1.Xdpd"].map(String::from) {
            let answer =
                HealthClient::new(channel.clone()).check(HealthCheckRequest { service }).await;
            assert_eq!(answer.unwrap().get_ref().status(), ServingStatus::Serving);
        }
        let questions = [
            MessageRequest::ListServices(String::new()),
            MessageRequest::FileContainingSymbol("xdpd.v1.Xdpd".into()),
        ];
        let questions = questions.map(|question| ServerReflectionRequest {
            message_request: Some(question),
            ..Default::default()
        });
        let mut client = ServerReflectionClient::new(channel);
        let mut answers = client
            .server_reflection_info(tokio_stream::iter(questions))
            .await
            .unwrap()
            .into_inner();
        let mut next = async || answers.message().await.unwrap().unwrap().message_response.unwrap();
        let MessageResponse::ListServicesResponse(list) = next().await else { panic!("no list") };
        assert!(list.service.iter().any(|service| service.name == "xdpd.v1.Xdpd"));
        let MessageResponse::FileDescriptorResponse(files) = next().await else {
            panic!("no file")
        };
        assert!(String::from_utf8_lossy(&files.file_descriptor_proto[0]).contains("WatchStats"));
    });
}

#[test]
fn status_codes() {
    let bed = Testbed::new(0, "rules = [{ name = 'filed', action = 'drop' }]");
    let rule = |name: &str, action: &str| AddRuleRequest {
        rule: Some(Rule { name: name.into(), action: action.into(), ..Default::default() }),
        ..Default::default()
    };
    bed.call(async |mut client| {
        let attach = AttachRequest { interfaces: vec!["eth9".into()], ..Default::default() };
        let delete = DeleteRuleRequest { name: "filed".into(), ..Default::default() };
        let stale = ApplyRequest { expected_revision: Some(999), ..Default::default() };
        for (answer, code) in [
            (client.add_entries(ban(vec!["nonsense".into()])).await, Code::InvalidArgument),
            (client.add_rule(AddRuleRequest::default()).await, Code::InvalidArgument),
            (client.add_rule(rule("new", "cpu:nobody")).await, Code::NotFound),
            (client.attach(attach).await, Code::NotFound),
            (client.add_rule(rule("filed", "pass")).await, Code::AlreadyExists),
            (client.delete_rule(delete).await, Code::FailedPrecondition),
            (client.add_entries(ban(vec!["::1".into(); 70_000])).await, Code::ResourceExhausted),
            (client.apply(stale).await, Code::Aborted),
        ] {
            let refusal = answer.unwrap_err();
            assert_eq!(refusal.code(), code, "{refusal}");
        }
    });
}

#[test]
fn entries_stream_in_and_stats_stream_out() {
    let bed = Testbed::new(1, "interfaces.eth0 = {}");
    bed.call(async |mut client| {
        let bans = (0..200).map(|host| ban(vec![format!("203.0.113.{host}")]));
        let result = client.stream_entries(tokio_stream::iter(bans)).await.unwrap();
        assert_eq!(result.get_ref().entries, 200);

        let request = WatchStatsRequest { rules: false, interval_ms: 50, ..Default::default() };
        let mut readings = client.watch_stats(request).await.unwrap().into_inner();
        let mut blocked =
            async || readings.message().await.unwrap().unwrap().interfaces[0].drops["block"];
        assert_eq!(blocked().await, 0);
        bed.send(&Packet::default().from("203.0.113.199"), 25);
        for _ in 0..600 {
            if blocked().await == 25 {
                return;
            }
        }
        panic!("the stream never showed the drops");
    });
}
