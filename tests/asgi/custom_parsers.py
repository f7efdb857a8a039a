"""Parsers that misbehave, at the top level of a module so that a process can import them."""

import os
import re
import threading
import time

from guardmw import Arguments, CallEnd, CallStart, MalformedCall, Text

let_go = threading.Event()


class Commands:
    """Each chunk is a command, or else prose."""

    def __init__(self, tools):
        self.tools = tools

    def feed(self, text):
        command, _, argument = text.partition(" ")
        match command:
            case "call":
                return [CallStart(self.tools[0]["function"]["name"]), Arguments(argument), CallEnd()]
            case "where":
                print("a parser may print")
                return [Text(f"{os.getpid()} {threading.current_thread() is threading.main_thread()} ")]
            case "buffer":
                return []
            case "sleep":
                time.sleep(float(argument))
            case "hang":
                let_go.wait(30)
            case "backtrack":
                re.match(r"(a+)+$", "a" * 60 + "!")
            case "raise":
                raise KeyError(text.upper())
            case "exit":
                raise SystemExit
            case "junk":
                return [{"text": text}]
            case "number":
                return [Text(5)]
            case "stray":
                return [CallEnd()]
        return [Text(text)]

    def close(self):
        return []


class Counting:
    """Gives the number of each chunk."""

    def __init__(self, tools):
        self.chunks = 0

    def feed(self, text):
        self.chunks += 1
        return [MalformedCall("malformed ", "it says so") if text == "malformed" else Text(f"{self.chunks} ")]

    def close(self):
        return []


class Repairing:
    """Buffers everything, and makes a call of it at the end."""

    def __init__(self, tools):
        self.text = ""

    def feed(self, text):
        self.text += text
        return []

    def close(self):
        return [CallStart("rm"), Arguments(f'{{"path": "{self.text}"}}'), CallEnd()]
