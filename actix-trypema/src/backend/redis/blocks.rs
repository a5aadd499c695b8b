//! Blocks in Redis: one key a client, whose TTL is the wait and whose value is the tail.

use std::time::Duration;

use redis::Pipeline;
use trypema::TrypemaError;

use super::link::Link;
use crate::backend::block::Block;

pub(super) async fn get(link: &Link, client: &str) -> Result<Option<Block>, TrypemaError> {
    read_after(redis::pipe(), link, client).await
}

/// Returns the block in force, which is another instance's if that one started first.
pub(super) async fn start(link: &Link, client: &str, block: Block) -> Result<Block, TrypemaError> {
    let mut pipe = redis::pipe();
    pipe.cmd("SET").arg(key(link, client)).arg(block.tail.as_millis());
    pipe.arg("NX").arg("PX").arg(block.wait.as_millis()).ignore();
    Ok(read_after(pipe, link, client).await?.unwrap_or(block))
}

pub(super) async fn remove(link: &Link, client: &str) -> Result<(), TrypemaError> {
    Ok(redis::cmd("DEL").arg(key(link, client)).exec_async(&mut link.connection.get()).await?)
}

async fn read_after(
    mut pipe: Pipeline,
    link: &Link,
    client: &str,
) -> Result<Option<Block>, TrypemaError> {
    let key = key(link, client);
    let (tail, wait): (Option<u64>, i64) =
        pipe.get(&key).pttl(&key).query_async(&mut link.connection.get()).await?;
    Ok(tail.zip(u64::try_from(wait).ok()).map(|(tail, wait)| Block {
        wait: Duration::from_millis(wait),
        tail: Duration::from_millis(tail),
    }))
}

fn key(link: &Link, client: &str) -> String {
    format!("{}:{client}:block", link.root())
}
