// Usage: node drivers.js CLIENT URL. Prints the text that the client got, the calls that it would run, and its ending.
import { HttpAgent } from "@ag-ui/client";
import Anthropic from "@anthropic-ai/sdk";
import { AbstractChat, DefaultChatTransport } from "ai";
import OpenAI from "openai";

const [name, url] = process.argv.slice(2);
const seen = { text: "", calls: [], stop: null };
const credentials = { apiKey: "unused", maxRetries: 0 };
const messages = [{ role: "user", content: "Hi" }];
const schema = { type: "object", properties: { path: { type: "string" } } };

class Chat extends AbstractChat {}

function chatState() {
  return {
    status: "ready",
    messages: [],
    snapshot: structuredClone.bind(globalThis),
    pushMessage(message) { this.messages.push(message); },
    popMessage() { this.messages.pop(); },
    replaceMessage(index, message) { this.messages[index] = message; },
  };
}

const drivers = {
  async ai() {
    const chat = new Chat({
      state: chatState(),
      transport: new DefaultChatTransport({ api: `${url}/vercel` }),
      onToolCall: ({ toolCall }) => { seen.calls.push([toolCall.toolName, toolCall.input]); },
      onFinish: ({ finishReason }) => { seen.stop = finishReason === "length" ? "cut" : "normal"; },
    });
    await chat.sendMessage({ text: "Hi" });
    const parts = chat.lastMessage.parts;
    seen.text = parts.filter((part) => part.type === "text").map((part) => part.text).join("");
    if (chat.error) throw chat.error;
    if (parts.some((part) => part.state?.endsWith("streaming"))) throw new Error("a part is still streaming");
  },

  async "@ag-ui/client"() {
    let failure;
    await new HttpAgent({ url: `${url}/ag-ui` }).runAgent(
      { tools: [{ name: "rm", description: "Remove a path.", parameters: schema }] },
      {
        onTextMessageContentEvent: ({ event }) => { seen.text += event.delta; },
        onToolCallEndEvent: (call) => { seen.calls.push([call.toolCallName, call.toolCallArgs]); },
        onRunFinishedEvent: ({ event }) => { seen.stop = event.metadata?.guardmw ? "cut" : "normal"; },
        onRunErrorEvent: ({ event }) => { failure = new Error(event.message); },
      },
    );
    if (failure) throw failure;
  },

  async "openai, Chat"() {
    const tools = [{ type: "function", function: { name: "rm", parameters: schema } }];
    const client = new OpenAI({ baseURL: `${url}/v1`, ...credentials });
    const stream = client.chat.completions.stream({ model: "m", messages, tools });
    stream.on("content", (delta) => { seen.text += delta; });
    stream.on("tool_calls.function.arguments.done", (call) => {
      seen.calls.push([call.name, JSON.parse(call.arguments)]);
    });
    const [choice] = (await stream.finalChatCompletion()).choices;
    seen.stop = choice.finish_reason === "length" ? "cut" : "normal";
  },

  async "openai, Responses"() {
    const tools = [{ type: "function", name: "rm", parameters: schema }];
    const client = new OpenAI({ baseURL: `${url}/v1`, ...credentials });
    const stream = client.responses.stream({ model: "m", input: "Hi", tools });
    stream.on("response.output_text.delta", (event) => { seen.text += event.delta; });
    const response = await stream.finalResponse();
    const calls = response.output.filter((item) => item.type === "function_call");
    seen.calls = calls.map((call) => [call.name, JSON.parse(call.arguments)]);
    seen.stop = response.status === "incomplete" ? "cut" : "normal";
  },

  async "@anthropic-ai/sdk"() {
    const tools = [{ name: "rm", input_schema: schema }];
    const client = new Anthropic({ baseURL: url, ...credentials });
    const stream = client.messages.stream({ model: "m", max_tokens: 999, messages, tools });
    stream.on("text", (delta) => { seen.text += delta; });
    stream.on("contentBlock", (block) => { if (block.type === "tool_use") seen.calls.push([block.name, block.input]); });
    seen.stop = (await stream.finalMessage()).stop_reason === "max_tokens" ? "cut" : "normal";
  },
};

try {
  await drivers[name]();
} catch (error) {
  seen.stop = `error: ${error.message}`;
}
console.log(JSON.stringify(seen));
