use std::iter;
use std::time::Duration;

use omni_core::{Image, Size};

use super::*;
use crate::scheduler::tests::{BUDGET, job};

/// A dispatcher with two attached ranks, and what each has been sent.
fn attached(warm_up: Option<Job>) -> (Dispatcher, [UnboundedReceiver<Round>; 2]) {
    let config = Config { ranks: 2, token: String::new(), budget: BUDGET, max_queue: 2, warm_up };
    let mut dispatcher = Dispatcher::new(config);
    let ranks = [0, 1].map(|rank| dispatcher.attach(rank).unwrap());
    (dispatcher, ranks)
}

fn ready() -> (Dispatcher, [UnboundedReceiver<Round>; 2]) {
    let (mut dispatcher, ranks) = attached(None);
    from_both(&mut dispatcher, Report::Loaded);
    (dispatcher, ranks)
}

fn from_both(dispatcher: &mut Dispatcher, report: Report) {
    (0..2).for_each(|rank| dispatcher.report(rank, report.clone()));
}

fn submit(dispatcher: &mut Dispatcher, job: Job) -> (JobId, UnboundedReceiver<Update>) {
    dispatcher.submit(vec![job]).unwrap().remove(0)
}

fn drain<T>(receiver: &mut UnboundedReceiver<T>) -> Vec<T> {
    iter::from_fn(|| receiver.try_recv().ok()).collect()
}

#[test]
fn a_rank_attaches_once() {
    let (mut dispatcher, _ranks) = attached(None);
    assert!(dispatcher.attach(1).is_none());
    assert!(dispatcher.attach(2).is_none());
}

#[test]
fn jobs_wait_until_every_rank_has_loaded_and_warmed_up() {
    let (mut dispatcher, [mut first, _]) = attached(Some(job(16, 1)));
    let (id, _updates) = submit(&mut dispatcher, job(64, 1));
    dispatcher.report(0, Report::Loaded);
    assert_eq!(drain(&mut first), []);

    dispatcher.report(1, Report::Loaded);
    dispatcher.report(0, Report::RoundDone);
    assert!(matches!(&drain(&mut first)[..], [round] if round.step == [WARM_UP]));
    assert_eq!(*dispatcher.status().borrow(), Status::WarmingUp);

    dispatcher.report(1, Report::RoundDone);
    assert_eq!(*dispatcher.status().borrow(), Status::Ready);
    assert!(matches!(&drain(&mut first)[..], [round] if round.step == [id]));
}

#[test]
fn a_failed_warm_up_is_fatal() {
    let (mut dispatcher, _ranks) = attached(Some(job(16, 1)));
    from_both(&mut dispatcher, Report::Loaded);
    dispatcher.report(1, Report::Failed { jobs: vec![WARM_UP], message: "NaN".into() });
    from_both(&mut dispatcher, Report::RoundDone);
    assert_eq!(*dispatcher.status().borrow(), Status::Stopped(Stop::Fault("the warm-up image failed: NaN".into())));
}

#[test]
fn ranks_get_the_same_rounds_one_ahead_of_the_slowest() {
    let (mut dispatcher, mut ranks) = ready();
    let _client = submit(&mut dispatcher, job(64, 9));
    let [first, second] = ranks.each_mut().map(drain);
    assert_eq!((first.len(), &first), (2, &second));

    dispatcher.report(0, Report::RoundDone);
    assert_eq!(drain(&mut ranks[0]), []);
    dispatcher.report(1, Report::RoundDone);
    assert_eq!(ranks.each_mut().map(|rank| drain(rank).len()), [1, 1]);
}

#[test]
fn a_job_gets_one_outcome_with_rank_zeros_times() {
    let (mut dispatcher, _ranks) = ready();
    let (id, mut updates) = submit(&mut dispatcher, job(16, 2));
    let (took, image) = (Duration::from_secs(1), Image { size: Size { width: 1, height: 1 }, rgb: vec![0; 3] });
    from_both(&mut dispatcher, Report::Encoded { job: id, prompt_truncated: true, took });
    from_both(&mut dispatcher, Report::Stepped { jobs: vec![id], took });
    from_both(&mut dispatcher, Report::Stepped { jobs: vec![id], took });
    from_both(&mut dispatcher, Report::Decoded { job: id, image, took });
    dispatcher.stop(Stop::Shutdown);

    let [Update::Stepped, Update::Stepped, Update::Done(Ok(finished))] = &drain(&mut updates)[..] else { panic!() };
    assert!(finished.prompt_truncated);
    assert_eq!(finished.timings, Timings { queue: Duration::ZERO, encode: took, denoise: 2 * took, decode: took });
}

#[test]
fn cancelled_and_failed_jobs_are_dropped_while_the_rest_go_on() {
    let (mut dispatcher, [mut first, _]) = ready();
    let mut queued = dispatcher.submit(vec![job(64, 9); 3]).unwrap();
    let [cancelled, failed, healthy] = [0, 1, 2].map(|index| queued[index].0);
    drain(&mut first);

    dispatcher.cancel(cancelled);
    dispatcher.report(1, Report::Failed { jobs: vec![failed], message: "out of memory".into() });
    from_both(&mut dispatcher, Report::RoundDone);
    assert_eq!(drain(&mut first), [Round { drop: vec![cancelled, failed], step: vec![healthy], ..Round::default() }]);
    assert!(matches!(drain(&mut queued[1].1)[..], [Update::Done(Err(Error::Failed(_)))]));
}

#[test]
fn a_full_queue_refuses_until_a_job_leaves_it() {
    let (mut dispatcher, _ranks) = attached(None);
    let queued = dispatcher.submit(vec![job(64, 1); 2]).unwrap();
    assert_eq!(dispatcher.submit(vec![job(64, 1)]).unwrap_err(), Error::QueueFull(2));
    dispatcher.cancel(queued[0].0);
    assert!(dispatcher.submit(vec![job(64, 1)]).is_ok());
}

#[test]
fn stopping_answers_running_waiting_and_later_jobs() {
    let (mut dispatcher, ranks) = ready();
    let queued = dispatcher.submit(vec![job(1024, 9); 2]).unwrap();
    dispatcher.stop(Stop::RankLost(1));
    dispatcher.stop(Stop::Shutdown);

    let lost = Error::Stopped(Stop::RankLost(1));
    for (_, mut updates) in queued {
        assert!(matches!(&drain(&mut updates)[..], [Update::Done(Err(error))] if *error == lost));
    }
    assert_eq!(dispatcher.submit(vec![job(64, 1)]).unwrap_err(), lost);
    assert!(ranks.iter().all(UnboundedReceiver::is_closed));
}
