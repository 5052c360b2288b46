// Reads MCP requests into structs, as a Go server does: a line of hex in, a line of JSON out.
package main

import (
	"bufio"
	"bytes"
	"encoding/hex"
	"encoding/json"
	"log"
	"os"
)

type message struct {
	ID     any     `json:"id"`
	Method *string `json:"method"`
	Params struct {
		Name      *string `json:"name"`
		URI       *string `json:"uri"`
		Arguments struct {
			Amount any `json:"amount"`
			Kind   any `json:"kind"`
			Task   struct {
				Status any `json:"status"`
			} `json:"task"`
		} `json:"arguments"`
	} `json:"params"`
}

func read(body []byte) map[string]any {
	var call message
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.UseNumber()
	if decoder.Decode(&call) != nil {
		return nil
	}
	arguments := call.Params.Arguments
	return map[string]any{
		"id":     call.ID,
		"method": call.Method,
		"name":   call.Params.Name,
		"uri":    call.Params.URI,
		"amount": arguments.Amount,
		"kind":   arguments.Kind,
		"status": arguments.Task.Status,
	}
}

func main() {
	lines, out := bufio.NewScanner(os.Stdin), json.NewEncoder(os.Stdout)
	for lines.Scan() {
		body, err := hex.DecodeString(lines.Text())
		if err == nil {
			err = out.Encode(read(body))
		}
		if err != nil {
			log.Fatal(err)
		}
	}
	if err := lines.Err(); err != nil {
		log.Fatal(err)
	}
}
