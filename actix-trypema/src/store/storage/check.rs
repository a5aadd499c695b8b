//! A test of an implementation of [`Storage`].

use std::{
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll},
    time::{Duration, SystemTime},
};

use futures_util::future::maybe_done;

use super::update::{Storage, Update, Write};
use crate::sync::lock;

const RACERS: usize = 4;
const ROUNDS: usize = 10;
/// A racer's update may lose to each of the others' first.
const TRIES: usize = 4 * RACERS;
const MINUTE: Duration = Duration::from_secs(60);

/// What is wrong with a [`Storage`].
#[derive(Debug, thiserror::Error)]
#[error("the storage {0}")]
pub struct CheckError(String);

type Values = Vec<Option<Vec<u8>>>;

/// Tests a storage, races included. Call it from a test, with the real database. It writes a few keys that
/// start with `actix-trypema.check:`, and expire in a minute.
///
/// # Errors
///
/// With the first thing that is wrong.
pub async fn check(storage: &impl Storage) -> Result<(), CheckError> {
    let root = format!("actix-trypema.check:{:016x}", rand::random::<u64>());
    let keys = |name: &str| ["a", "b/é", "c"].map(|key| format!("{root}.{name}.{key}")).to_vec();
    check_values(storage, &keys("values")).await?;
    for round in 0..ROUNDS {
        // Each round starts with keys that do not exist, which many databases cannot lock.
        check_race(storage, &keys(&round.to_string())).await?;
    }
    Ok(())
}

async fn check_values(storage: &impl Storage, keys: &[String]) -> Result<(), CheckError> {
    let large: Vec<_> = (0..=255).cycle().take(100_000).collect();
    let states = [
        (vec![None, None, None], "has a value for a key that was never written"),
        (
            vec![Some(large.clone()), None, Some(vec![0])],
            "does not give each key's bytes back, in the order of the keys",
        ),
        (
            vec![Some(large), Some(vec![2]), Some(vec![3])],
            "does not replace a value, or loses one that never expires",
        ),
    ];
    let writes = [
        vec![states[1].0[0].clone(), None, Some(vec![0])],
        vec![None, Some(vec![2]), Some(vec![3])],
        vec![Some(vec![1]); 3],
    ];
    for (round, ((expected, fault), writes)) in states.into_iter().zip(writes).enumerate() {
        let lifetime = (round > 0).then_some(MINUTE);
        if update(storage, keys, lifetime, move |_| writes.clone()).await? != expected {
            return Err(CheckError(fault.into()));
        }
    }
    Ok(())
}

/// Each racer twice makes every value a byte longer.
async fn check_race(storage: &impl Storage, keys: &[String]) -> Result<(), CheckError> {
    let grow = |values: &[Option<Vec<u8>>]| {
        // Long enough for another thread to read the same values.
        std::thread::sleep(Duration::from_millis(1));
        values.iter().map(|value| Some(vec![0; length(value.as_ref()) + 1])).collect()
    };
    let racer = async || {
        for _ in 0..2 {
            let seen = update(storage, keys, Some(MINUTE), grow).await?;
            if seen.iter().any(|value| *value != seen[0]) {
                return Err(CheckError(
                    "is not atomic: an update saw only a part of another's writes".into(),
                ));
            }
        }
        Ok(())
    };
    race((0..RACERS).map(|_| racer())).await.into_iter().collect::<Result<(), _>>()?;
    match update(storage, keys, None, |_| Vec::new())
        .await?
        .iter()
        .map(|it| length(it.as_ref()))
        .min()
    {
        Some(stored) if stored == 2 * RACERS => Ok(()),
        stored => Err(CheckError(format!(
            "is not atomic: of {} updates that raced, {} took effect; lock each key until the writes are \
             stored, even one that does not exist yet",
            2 * RACERS,
            stored.unwrap_or(0)
        ))),
    }
}

fn length(value: Option<&Vec<u8>>) -> usize {
    value.map_or(0, Vec::len)
}

/// Stores what `step` returns for each key, if anything. Returns the values that it was last given.
async fn update(
    storage: &impl Storage,
    keys: &[String],
    lifetime: Option<Duration>,
    step: impl Fn(&[Option<Vec<u8>>]) -> Values + Send + Sync + 'static,
) -> Result<Values, CheckError> {
    let seen = Arc::new(Mutex::new(None));
    let (own_keys, shared) = (keys.to_vec(), Arc::clone(&seen));
    let mut update = Update::new(keys.to_vec(), MINUTE, move |now, values| {
        *lock(&shared) = Some((now, values.to_vec()));
        let expires = lifetime.map(|lifetime| now + lifetime);
        let write = |(key, value): (&String, Option<_>)| {
            Some(Write { key: key.clone(), value: value?, expires })
        };
        own_keys.iter().zip(step(values)).filter_map(write).collect()
    });
    for tries in 1.. {
        match storage.update(&mut update).await {
            Ok(()) => break,
            Err(error) if error.is_not_stored() && tries < TRIES => {}
            Err(error) => return Err(CheckError(format!("failed: {error}"))),
        }
    }
    let is_near =
        |now: SystemTime| now.elapsed().unwrap_or_else(|ahead| ahead.duration()) < 60 * MINUTE;
    let fault = match lock(&seen).take() {
        None => "did not call `apply`",
        Some((_, values)) if values.len() != keys.len() => {
            "did not give `apply` one value for each key"
        }
        Some((now, _)) if !is_near(now) => {
            "gave `apply` a time that is more than an hour from this machine's"
        }
        Some((_, values)) => return Ok(values),
    };
    Err(CheckError(fault.into()))
}

/// Polls each future on a thread of its own, so that even those which never await overlap.
async fn race<F: Future<Output: Send> + Send>(futures: impl Iterator<Item = F>) -> Vec<F::Output> {
    let mut racers: Vec<Pin<Box<_>>> = futures.map(|future| Box::pin(maybe_done(future))).collect();
    std::future::poll_fn(|cx| {
        let (waker, runtime) = (cx.waker(), &tokio::runtime::Handle::try_current());
        std::thread::scope(|scope| {
            for racer in &mut racers {
                scope.spawn(move || {
                    let _context = runtime.as_ref().map(tokio::runtime::Handle::enter);
                    let _ = racer.as_mut().poll(&mut Context::from_waker(waker));
                });
            }
        });
        if racers.iter_mut().all(|racer| racer.as_mut().output_mut().is_some()) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    })
    .await;
    racers.iter_mut().filter_map(|racer| racer.as_mut().take_output()).collect()
}
