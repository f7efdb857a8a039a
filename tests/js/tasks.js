// Usage: node tasks.js DIALECT streamed|whole URL... Gives Vercel's AI SDK a task at each URL, and prints the runs and the error of each.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createGoogleGenerativeAI } from "@ai-sdk/google";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

globalThis.AI_SDK_LOG_WARNINGS = false;

const [dialect, form, ...urls] = process.argv.slice(2);
const models = {
  Chat: (options) => createOpenAI(options).chat("m"),
  Responses: (options) => createOpenAI(options).responses("m"),
  Messages: (options) => createAnthropic(options)("m"),
  Gemini: (options) => createGoogleGenerativeAI(options)("m"),
};

async function attempt(url) {
  const seen = { runs: [], error: null };
  const path = z.string().default("DEFAULT");
  const recording = (inputSchema, result) =>
    tool({ inputSchema, execute: async (input) => { seen.runs.push(input); return result; } });
  const request = {
    model: models[dialect]({ baseURL: `${url}/${dialect === "Gemini" ? "v1beta" : "v1"}`, apiKey: "unused" }),
    prompt: "Tidy up.",
    tools: {
      rm: recording(z.object({ path, dry_run: z.boolean().default(false) }), "It is gone."),
      ls: recording(z.object({ path }), "It is empty."),
    },
    stopWhen: stepCountIs(8),
    telemetry: { isEnabled: false },
  };
  const onError = (error) => { seen.error = error.message ?? JSON.stringify(error); };
  if (form === "streamed") {
    await streamText({ ...request, onError: ({ error }) => onError(error) }).consumeStream({ onError });
  } else {
    await generateText(request).catch(onError);
  }
  return seen;
}

console.log(JSON.stringify(await Promise.all(urls.map(attempt))));
