mod faults;
mod leasing;
mod reserved;
mod upkeep;

use gpupool_pool::{Cause, Code, LeaseState, Problem};

use super::rig::{Job, Rig};

impl Rig {
    fn is_active(&self, job: &Job) -> bool {
        self.view(job).state == LeaseState::Active
    }

    #[track_caller]
    fn assert_waits(&self, job: &Job, words: &str) {
        let reason = self.view(job).waiting.expect("it should be waiting").reason;
        assert!(reason.contains(words), "{reason}");
    }

    #[track_caller]
    fn assert_ended(&self, job: &Job, cause: Cause, words: &str) {
        let ending = self.view(job).ended.expect("it should have ended");
        assert!(ending.cause == cause && ending.message.contains(words), "{ending:?}");
    }
}

#[track_caller]
fn assert_refused<T>(result: Result<T, Problem>, code: Code, words: &str) {
    let problem = result.err().expect("it should be refused");
    assert!(problem.code == code && problem.message.contains(words), "{problem:?}");
}
