//! Single DNS queries, with no cache and no search list, so that an answer is the server's own.

use agent_ports::{Answer, Record};
use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{Name, RData};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};

const DEADLINE: Duration = Duration::from_secs(3);

pub async fn query(server: SocketAddr, recursive: bool, name: &str, kind: &str) -> io::Result<Answer> {
    let mut question = Message::new(fastrand::u16(..), MessageType::Query, OpCode::Query);
    question.metadata.recursion_desired = recursive;
    let name = Name::from_ascii(format!("{name}.")).map_err(io::Error::other)?;
    question.add_query(Query::query(name, kind.parse().map_err(io::Error::other)?));
    let late = |_| io::Error::other(format!("{} does not answer", server.ip()));
    let reply = tokio::time::timeout(DEADLINE, exchange(server, &question))
        .await
        .map_err(late)??;
    let code = reply.metadata.response_code;
    Ok(Answer {
        failure: (!matches!(code, ResponseCode::NoError | ResponseCode::NXDomain)).then(|| code.to_string()),
        records: reply.answers.iter().map(record).collect(),
        authority: reply.authorities.iter().map(record).collect(),
    })
}

async fn exchange(server: SocketAddr, question: &Message) -> io::Result<Message> {
    let bytes = question.to_vec().map_err(io::Error::other)?;
    let anywhere: IpAddr = if server.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((anywhere, 0)).await?;
    socket.connect(server).await?;
    socket.send(&bytes).await?;
    let mut buffer = vec![0; 4096];
    let reply = loop {
        let length = socket.recv(&mut buffer).await?;
        if let Some(reply) = Message::from_vec(&buffer[..length])
            .ok()
            .filter(|reply| reply.metadata.id == question.metadata.id)
        {
            break reply;
        }
    };
    if !reply.metadata.truncation {
        return Ok(reply);
    }
    let mut stream = TcpStream::connect(server).await?;
    stream
        .write_all(&[&(bytes.len() as u16).to_be_bytes()[..], &bytes].concat())
        .await?;
    buffer.resize(stream.read_u16().await?.into(), 0);
    stream.read_exact(&mut buffer).await?;
    Message::from_vec(&buffer).map_err(io::Error::other)
}

fn record(record: &hickory_proto::rr::Record) -> Record {
    let plain = |text: String| text.trim_end_matches('.').to_ascii_lowercase();
    let ttl = match &record.data {
        RData::SOA(soa) => record.ttl.min(soa.minimum),
        _ => record.ttl,
    };
    Record {
        name: plain(record.name.to_ascii()),
        kind: record.record_type().to_string(),
        ttl,
        value: plain(record.data.to_string()),
    }
}
