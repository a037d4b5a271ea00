use super::supervisor::{on_thread, run_once};
use super::*;

enum Broken {
    OnTheRuntime,
    OnItsThread,
}

impl Service for Broken {
    const NAME: &str = "broken";

    async fn run(self: Arc<Self>) -> Result<()> {
        match *self {
            Self::OnTheRuntime => panic!("on purpose"),
            Self::OnItsThread => on_thread(self, |_| panic!("on purpose")).await,
        }
    }
}

#[tokio::test]
async fn a_panic_reaches_the_supervisor_as_an_error() {
    for service in [Broken::OnTheRuntime, Broken::OnItsThread] {
        let cause = run_once(Arc::new(service)).await.unwrap_err();
        assert!(cause.message.contains("panicked"), "{cause}");
    }
}
