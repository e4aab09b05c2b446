//! One caller on the control socket.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde::Serialize;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::{Reply, Request};
use crate::admin::proxy::Proxy;
use crate::admin::{overview, rebalance, recording, status, tap};

const LARGEST_REQUEST: u64 = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(30);
/// Batches that may wait for a tap's reader. Workers drop and count the rest.
const TAP_BACKLOG: usize = 64;

/// None if there is none, which the caller is told.
pub async fn read_request(mut stream: UnixStream) -> Option<(UnixStream, Request)> {
    let read = async {
        let mut line = Vec::new();
        timeout(TIMEOUT, BufReader::new((&mut stream).take(LARGEST_REQUEST)).read_until(b'\n', &mut line)).await??;
        serde_json::from_slice(&line).context("the running proxy does not understand this request")
    };
    let request = read.await.map_err(|error| refuse(&stream, format!("{error:#}"))).ok()?;
    Some((stream, request))
}

/// For a caller who has been sent nothing, so that the socket has room.
pub fn refuse(stream: &UnixStream, reason: String) {
    // The caller may be gone.
    let _ = rustix::io::write(stream, format!("{}\n", json!(Reply::<()>::Error(reason))).as_bytes());
}

pub async fn run(mut stream: UnixStream, request: Request, proxy: Rc<Proxy>) {
    if matches!(request, Request::Handover) {
        // The successor says so if it gets nothing.
        let _ = proxy.successors.add(stream, &proxy.plugins).await;
    } else if let Err(error) = answer(&mut stream, request, &proxy).await {
        // The caller may be gone.
        let _ = send(&mut stream, Reply::<()>::Error(format!("{error:#}"))).await;
    }
}

async fn answer(stream: &mut UnixStream, request: Request, proxy: &Rc<Proxy>) -> Result<()> {
    match request {
        Request::Status => send(stream, Reply::Ok(status::of(proxy).await)).await,
        Request::Clients => send(stream, Reply::Ok(proxy.clients().await)).await,
        Request::Links => {
            let mut links = proxy.on_each_worker(|core| core.link_reports()).await.concat();
            links.sort_by_key(|link| link.id);
            send(stream, Reply::Ok(links)).await
        }
        Request::Consumers => {
            let mut consumers = proxy.on_each_worker(|core| core.consumer_reports()).await.concat();
            consumers.sort_by_key(|consumer| (consumer.client, consumer.channel));
            send(stream, Reply::Ok(consumers)).await
        }
        Request::Close { client } => {
            proxy.close_client(client).await?;
            send(stream, Reply::Ok(json!({ "closed": client }))).await
        }
        Request::Drain { upstream, undo } => {
            let name = proxy.set_draining(&upstream, !undo).await?;
            send(stream, Reply::Ok(json!({ "upstream": name, "draining": !undo }))).await
        }
        Request::Rebalance => answer_with(stream, rebalance::run(proxy).await?).await,
        Request::Cutover(order) => {
            let report = proxy.cutovers.order(proxy, order, || matches!(stream.try_read(&mut [0]), Ok(0))).await?;
            answer_with(stream, report).await
        }
        Request::Cutovers => answer_with(stream, proxy.cutovers.reports(proxy)).await,
        Request::Events(query) => proxy.followers.answer(stream, &proxy.shared.history, &query).await,
        Request::Overview(interval) => answer_with(stream, overview::of(proxy, interval).await).await,
        Request::Reload => answer_with(stream, proxy.reload(false).await?).await,
        Request::ReloadResettingPlugins => answer_with(stream, proxy.reload(true).await?).await,
        Request::Record(order) => recording::run(stream, proxy, order).await,
        Request::Handover => Ok(()),
        Request::Plugin(request) => send(stream, Reply::Ok(proxy.plugins.handle(request).await?)).await,
        Request::Tap(filter) => stream_frames(stream, proxy, &filter).await,
        Request::Socket(address) => pass_socket(stream, proxy, &address),
    }
}

pub async fn answer_with(stream: &mut UnixStream, value: impl Serialize) -> Result<()> {
    send(stream, Reply::Ok(value)).await
}

pub fn reply_line(value: impl Serialize) -> Result<Vec<u8>> {
    Ok([serde_json::to_vec(&Reply::Ok(value))?, b"\n".into()].concat())
}

async fn send(stream: &mut UnixStream, reply: Reply<impl Serialize>) -> Result<()> {
    let mut line = serde_json::to_vec(&reply)?;
    line.push(b'\n');
    Ok(timeout(TIMEOUT, stream.write_all(&line)).await??)
}

async fn stream_frames(stream: &mut UnixStream, proxy: &Proxy, filter: &tap::Filter) -> Result<()> {
    let (sink, mut batches) = mpsc::channel(TAP_BACKLOG);
    for worker in &proxy.workers {
        worker.tap(sink.clone()).await;
    }
    drop(sink);
    // Workers take commands in order, so after this every one of them is tapping.
    proxy.on_each_worker(|_| ()).await;
    send(stream, Reply::Ok(())).await?;
    loop {
        let batch = tokio::select! {
            batch = batches.recv() => batch,
            _ = stream.read_u8() => None,
        };
        let Some(batch) = batch else { return Ok(()) };
        let mut lines = Vec::new();
        for event in filter.events(&batch) {
            lines.extend(reply_line(event)?);
        }
        // No deadline: a pager may stall as long as it likes, and costs the workers only a count.
        stream.write_all(&lines).await?;
        // Health checks and signals share this thread.
        tokio::task::yield_now().await;
    }
}

fn pass_socket(stream: &UnixStream, proxy: &Proxy, address: &str) -> Result<()> {
    let (current, http) = (proxy.current.borrow(), proxy.http.borrow());
    let mut all = current.listening.bound.iter().map(|bound| &**bound).chain(&*http);
    let socket = [all.find_map(|bound| bound.share(address)).context("not listening there")?];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    rights.push(SendAncillaryMessage::ScmRights(&socket));
    sendmsg(stream, &[IoSlice::new(b"\n")], &mut rights, SendFlags::empty())?;
    Ok(())
}
