//! Who is refused, the limits, and how a server ends.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use raddle::devices::Opened;
use raddle::sched::Machine;
use raddle::{Blueprint, Engine, Model};
use raddle_sim::{Failure, Faults, Sim, SimOptions};
use serde_json::json;

use super::client::{CHAT, MODEL, PATIENCE, Reply, Running, TEXT, engine_options};
use super::fixture;
use crate::{Access, ApiKey, Error, Limits, ServerOptions};

const SHORT: &str = r#"{"prompt": "a", "max_tokens": 2}"#;

fn with_access(access: Access) -> Running {
    Running::new(ServerOptions { access, ..ServerOptions::default() })
}

fn with_limits(limits: Limits) -> Running {
    Running::new(ServerOptions { limits, ..ServerOptions::default() })
}

#[test]
fn foreign_hosts_and_origins_are_refused_unless_listed() {
    let closed = with_access(Access::default());
    let (hosts, origins) = (vec!["llm.example".to_owned()], vec!["https://app.example".to_owned()]);
    let open = with_access(Access { hosts, origins, ..Access::default() });
    let cases: [(&[&str], _); 16] = [
        (&["Host: 0.0.0.0:8080"], [200, 200]),
        (&["Host: [::]:8080"], [200, 200]),
        (&["Host: 0.0.0.0:8080", "Origin: http://other.example"], [403, 403]),
        (&["Host: localhost:8080"], [200, 200]),
        (&["Host: [::1]:80"], [200, 200]),
        (&["Host: 127.0.0.1:1", "Origin: http://127.0.0.1:1"], [200, 200]),
        (&["Host: LLM.example:443"], [403, 200]),
        (&["Origin: https://app.example"], [403, 200]),
        (&["Host: localhost.example"], [403, 403]),
        (&["Host: llm.example@localhost"], [403, 403]),
        (&["Host: 192.0.2.1"], [403, 403]),
        (&["Host: localhost", "Host: other.example"], [403, 403]),
        (&["Host: other.example", "Origin: http://other.example"], [403, 403]),
        (&["Host: localhost:1", "Origin: http://localhost:2"], [403, 403]),
        (&["Origin: https://app.example.other.example"], [403, 403]),
        (&["Origin: null"], [403, 403]),
    ];
    for (headers, statuses) in cases {
        for path in ["/v1/models", "/health"] {
            assert_eq!([&closed, &open].map(|server| server.get(path, headers).status), statuses, "{headers:?}");
        }
    }
    closed.get("http://other.example/v1/models", &["Host: localhost"]).error(403);
    assert!(closed.get("/", &["Origin: null"]).error(403)["message"].to_string().contains("--allow-origin"));
}

#[test]
fn all_but_health_and_a_browsers_preflight_need_a_key() {
    let keys = ["first", "second"].map(|secret| ApiKey::new(secret).unwrap()).into();
    let access = Access { keys, origins: vec!["*".to_owned()], ..Access::default() };
    assert!(!format!("{access:?}").contains("first"));
    let server = with_access(access);
    for path in ["/v1/models", "/metrics", CHAT, "/health/../v1/models"] {
        for header in ["X: y", "Authorization: Bearer firs", "Authorization: Bearer ", "Authorization: Basic first"] {
            assert_eq!(server.get(path, &[header]).error(401)["code"], "invalid_api_key");
        }
    }
    assert_eq!(server.get("/v1/models", &["Authorization: bearer second"]).status, 200);
    assert_eq!(server.get("/health", &[]).status, 200);
    let asking = ["Origin: https://app.example", "Access-Control-Request-Headers: authorization"];
    let Reply { status, head, .. } = Reply::read(server.send(&format!("OPTIONS {CHAT}"), &asking, ""));
    assert!(
        status == 204 && head.contains("allow-origin: https://app.example") && head.contains("headers: authorization")
    );
}

#[test]
fn listening_beyond_loopback_needs_a_key_or_a_waiver() {
    let check = |access: Access, address: &str| access.check(address.parse().unwrap());
    for address in ["0.0.0.0:1", "[::]:1", "192.0.2.1:1"] {
        assert!(matches!(check(Access::default(), address), Err(Error::Unprotected(_))));
        check(Access { waives_key: true, ..Access::default() }, address).unwrap();
        check(Access { keys: vec![ApiKey::new("k").unwrap()], ..Access::default() }, address).unwrap();
    }
    assert!(["", "a b", "é"].iter().all(|secret| ApiKey::new(secret).is_err()));
    for name in ["https://a.example/", "a.example:80", "https://*.example", ""].map(str::to_owned) {
        assert!(check(Access { origins: vec![name.clone()], ..Access::default() }, "[::1]:1").is_err(), "{name}");
        assert!(check(Access { hosts: vec![name], ..Access::default() }, "[::1]:1").is_err());
    }
}

#[test]
fn large_bodies_and_schemas_and_a_full_queue_are_refused() {
    let server = with_limits(Limits { body_bytes: 1000, schema_bytes: 100, queue: 1, ..Limits::default() });
    // Before the body is sent, while it is, and with no length told.
    Reply::read(server.say(&format!("POST {TEXT} HTTP/1.0\r\nContent-Length: 1001\r\n\r\n"))).error(413);
    server.post(TEXT, &json!({ "prompt": "a".repeat(16 << 20) })).error(413);
    let chunks = format!("258\r\n{}\r\n", " ".repeat(0x258)).repeat(2);
    Reply::read(server.say(&format!("POST {TEXT} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n{chunks}"))).error(413);

    let format = json!({ "type": "json_schema", "json_schema": { "schema": { "title": "a".repeat(100) } } });
    let error = server.post(TEXT, &json!({ "prompt": "a", "response_format": format })).error(400);
    assert!(error["message"].to_string().contains("limited to 100 bytes"));

    let seated = [(); 3].map(|()| server.take_seat(SHORT));
    let refused = server.post(TEXT, &json!({ "prompt": "a" }));
    assert!(refused.error(429)["code"] == "queue_full" && refused.head.contains("retry-after: 1"));
    assert_eq!(server.get("/health", &[]).status, 200);
    for mut stream in seated {
        stream.write_all(SHORT.as_bytes()).unwrap();
        assert_eq!(Reply::read(stream).status, 200);
    }
    server.post(TEXT, &json!({ "prompt": "a", "n": 3 })).json();
}

#[test]
fn clients_that_fall_silent_or_stop_reading_are_dropped() {
    let mut server = with_limits(Limits { patience: Duration::from_millis(300), ..Limits::default() });
    let said = ["", "POST /v1/comp", "GET /health HTTP/1.1\r\n\r\n"].map(|bytes| server.say(bytes));
    Reply::read(server.take_seat(SHORT)).error(408);
    for mut stream in said {
        stream.read_to_end(&mut Vec::new()).unwrap();
    }
    // These answers are more than the system buffers, so the server could not drain if it waited to send them.
    let mut deaf = server.say("");
    let request = format!("GET /{} HTTP/1.1\r\n\r\n", "a".repeat(30_000));
    while deaf.write_all(request.as_bytes()).is_ok() {}
    server.stop = None;
    server.thread.join().unwrap();
}

#[test]
fn a_server_that_is_told_to_stop_finishes_what_it_has_begun() {
    let mut server = Running::new(ServerOptions::default());
    let (mut idle, mut begun) = (server.say("GET /health HTTP/1.1\r\n\r\n"), server.take_seat(SHORT));
    idle.read_exact(&mut [0]).unwrap();
    server.stop = None;
    idle.read_to_end(&mut Vec::new()).unwrap();
    assert!(TcpStream::connect(server.address).is_err());
    begun.write_all(SHORT.as_bytes()).unwrap();
    assert_eq!(Reply::read(begun).json()["usage"]["completion_tokens"], 2);
    server.thread.join().unwrap();
}

/// A server whose device fails at this one of its calls, counted from the end of loading.
fn failing_at(device: SimOptions, call: u64, failure: Failure) -> Running {
    let load = |faults: Faults| {
        let sim = Sim::new(SimOptions { faults: faults.clone(), ..device.clone() });
        let (devices, model) =
            (Opened::from_machine(Machine::new(vec![Box::new(sim)]).unwrap()), Model::open(fixture(MODEL)));
        let mut engine = Engine::new(Blueprint::on(&devices, &model.unwrap(), &engine_options()).unwrap()).unwrap();
        engine.prepare().unwrap();
        (engine, faults.calls())
    };
    let (_, calls) = load(Faults::default());
    Running::on(load(Faults::at(calls + call, failure)).0, ServerOptions::default())
}

#[test]
fn health_returns_without_a_request_once_a_failure_has_passed() {
    // Its first call maps an input. Unlike a submission, that can fail and leave the device whole.
    let server = failing_at(SimOptions::staged("gpu"), 0, Failure::OutOfMemory);
    let request = json!({ "prompt": "a", "max_tokens": 2 });
    server.post(TEXT, &request).error(503);
    let began = Instant::now();
    while server.get("/health", &[]).status != 200 {
        assert!(began.elapsed() < PATIENCE, "it never recovers");
        std::thread::sleep(Duration::from_millis(50));
    }
    server.post(TEXT, &request).json();
}

#[test]
fn a_lost_device_fails_its_requests_and_the_health_check() {
    let server = failing_at(SimOptions::host("cpu"), 10, Failure::DeviceLost);
    assert_eq!(server.get("/health", &[]).json(), json!({ "status": "ok" }));
    let stream = server.post(TEXT, &json!({ "prompt": "a", "max_tokens": 50, "ignore_eos": true, "stream": true }));
    let last = stream.body.trim_end().lines().last().unwrap();
    assert!(last.starts_with(r#"data: {"error":"#) && last.contains("lost"), "{stream:?}");
    server.get("/health", &[]).error(503);
    server.post(TEXT, &json!({ "prompt": "a" })).error(503);
    assert!(server.get("/metrics", &[]).body.contains("\nraddle_engine_failing 1\n"));
}
