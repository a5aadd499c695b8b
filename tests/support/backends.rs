use std::time::Duration;

use actix_trypema::{
    Backend, BackendBuilder, Local, Registry, TestClock, TrypemaLimiter, TrypemaLimiterBuilder,
    extract::PeerIp,
    trypema::{RateLimit, WindowSize},
};

/// A kind of backend, with whatever server it needs.
#[expect(async_fn_in_trait, reason = "tests run on one thread")]
pub trait Fixture: Default {
    type Backend: Backend + Send;

    /// A new instance. On Redis, instances with one prefix share their counts.
    async fn configured(
        &self,
        seconds: u64,
        configure: impl FnOnce(BackendBuilder<Self::Backend>) -> BackendBuilder<Self::Backend>,
    ) -> Self::Backend;

    async fn backend(&self, seconds: u64) -> Self::Backend {
        self.configured(seconds, |builder| builder).await
    }

    /// Lets that much time pass on its backends' clock.
    async fn pass(&self, length: Duration) {
        actix_web::rt::time::sleep(length).await;
    }

    async fn pass_ms(&self, milliseconds: u64) {
        self.pass(Duration::from_millis(milliseconds)).await;
    }

    /// Has its server refuse every write, until the result is dropped. `Local` cannot fail.
    fn refuse_writes(&self) -> impl Sized {}

    async fn registry(&self) -> Registry {
        Registry::builder().backend("default", self.backend(60).await).build().unwrap()
    }

    /// A middleware by peer address that lacks only its rate, and is patient with a busy machine.
    async fn limiter(&self, seconds: u64) -> TrypemaLimiterBuilder<Self::Backend> {
        TrypemaLimiter::builder(self.backend(seconds).await)
            .namespace("test")
            .extractor(PeerIp::default())
            .backend_timeout(Duration::from_secs(5))
    }
}

/// A fixture whose server can stall and crash.
pub trait Stoppable: Fixture {
    fn pause(&self);

    fn resume(&self);

    fn kill(&self);

    /// Starts it empty.
    fn start(&self);
}

pub fn per_minute(limit: u64) -> RateLimit {
    RateLimit::per_minute_or_panic(limit as f64)
}

#[derive(Default)]
pub struct OnLocal;

impl Fixture for OnLocal {
    type Backend = Local;

    async fn configured(
        &self,
        seconds: u64,
        configure: impl FnOnce(BackendBuilder<Local>) -> BackendBuilder<Local>,
    ) -> Local {
        Local::configured(WindowSize::seconds_or_panic(seconds), configure).unwrap()
    }
}

#[derive(Default)]
pub struct OnTestClock(TestClock);

impl Fixture for OnTestClock {
    type Backend = Local;

    async fn configured(
        &self,
        seconds: u64,
        configure: impl FnOnce(BackendBuilder<Local>) -> BackendBuilder<Local>,
    ) -> Local {
        OnLocal.configured(seconds, |builder| configure(builder).clock(self.0.clone())).await
    }

    async fn pass(&self, length: Duration) {
        self.0.advance(length);
    }
}

pub(crate) struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

#[cfg(feature = "redis")]
macro_rules! redis_fixture {
    ($fixture:ident, $backend:ty) => {
        #[derive(Default)]
        pub struct $fixture(crate::RedisServer);

        impl std::ops::Deref for $fixture {
            type Target = crate::RedisServer;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }

        impl Stoppable for $fixture {
            fn pause(&self) {
                self.0.pause();
            }

            fn resume(&self) {
                self.0.resume();
            }

            fn kill(&self) {
                self.0.kill();
            }

            fn start(&self) {
                self.0.start();
            }
        }

        impl Fixture for $fixture {
            type Backend = $backend;

            async fn configured(
                &self,
                seconds: u64,
                configure: impl FnOnce(BackendBuilder<$backend>) -> BackendBuilder<$backend>,
            ) -> $backend {
                let window = WindowSize::seconds_or_panic(seconds);
                <$backend>::connect_with(self.url(), window, configure).await.unwrap()
            }

            fn refuse_writes(&self) -> impl Sized {
                self.run::<()>("CONFIG SET maxmemory 1");
                OnDrop(|| self.run::<()>("CONFIG SET maxmemory 0"))
            }
        }
    };
}

#[cfg(feature = "redis")]
redis_fixture!(OnRedis, actix_trypema::Redis);
#[cfg(feature = "redis")]
redis_fixture!(OnHybrid, actix_trypema::Hybrid);

/// Makes a test of each `async fn(impl Fixture)`, in a module named for the backend.
#[macro_export]
macro_rules! tests_on {
    ($module:ident, $fixture:ident: $($test:ident),*) => {
        mod $module {$(
            #[actix_web::test]
            async fn $test() {
                super::$test(<$crate::$fixture as Default>::default()).await;
            }
        )*}
    };
}

#[macro_export]
macro_rules! on_redis {
    ($($test:ident),* $(,)?) => {
        #[cfg(feature = "redis")]
        $crate::tests_on!(redis, OnRedis: $($test),*);
        #[cfg(feature = "redis")]
        $crate::tests_on!(hybrid, OnHybrid: $($test),*);
    };
}

#[macro_export]
macro_rules! on_databases {
    ($($test:ident),* $(,)?) => {
        #[cfg(feature = "postgres")]
        $crate::tests_on!(postgres, OnPostgres: $($test),*);
        #[cfg(feature = "sqlite")]
        $crate::tests_on!(sqlite, OnSqlite: $($test),*);
    };
}

#[macro_export]
macro_rules! on_every_backend {
    ($($test:ident),* $(,)?) => {
        $crate::tests_on!(local, OnLocal: $($test),*);
        $crate::on_redis!($($test),*);
        $crate::on_databases!($($test),*);
    };
}

/// For tests that let time pass with [`Fixture::pass`]. They keep a run on the system's clock too,
/// because only there does Trypema count the windows.
#[macro_export]
macro_rules! on_every_clock {
    ($($test:ident),* $(,)?) => {
        mod on_clocks {
            $(use super::$test;)*
            $crate::tests_on!(test_clock, OnTestClock: $($test),*);
            $crate::on_every_backend!($($test),*);
        }
    };
}
